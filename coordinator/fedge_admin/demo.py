"""`fedge demo`: a whole job on loopback, with real daemons, certificates and sandboxes."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedge.errors import BadInput, FedgeError
from fedge.serving.predictor import Predictor
from fedge.text import suggest
from fedge_admin import job_view, model_view, starter
from fedge_admin.job_files import read_job
from fedge_admin.loopback import COORDINATOR, LoopbackFleet
from fedge_admin.output import note

_GOOD_ACCURACY, _GOOD_DIAGNOSES, _GOOD_EXCESS_LOSS = 0.95, 0.93, 0.05

Predict = Callable[[Any], Any]


@dataclass(frozen=True)
class Demo:
    """It runs the template of the same name."""

    agents: int
    each_has: str
    # Scores the exported model on the agents' data. It returns figures and a "verdict", or raises if they are poor.
    judge: Callable[[Predict, list[Path]], dict[str, Any]]
    # Tries the model on one sample of an agent's, and says what came of it.
    show_off: Callable[[Predict, Path], str]


def _held_out_accuracy(predict: Predict, folders: list[Path]) -> dict[str, Any]:
    tests = [np.load(folder / "test.npz") for folder in folders]
    accuracy = float(np.concatenate([predict(test["pixels"]).argmax(1) == test["labels"] for test in tests]).mean())
    if accuracy < _GOOD_ACCURACY:
        raise FedgeError(f"the exported model scores only {accuracy:.1%} on the held-out digits")
    return {"accuracy": accuracy, "verdict": f"scores {accuracy:.1%} on held-out digits"}


def _against_least_squares(predict: Predict, folders: list[Path]) -> dict[str, Any]:
    parts = [np.load(folder / "rows.npz") for folder in folders]
    features, target = (np.concatenate([part[name] for part in parts]) for name in ("features", "progression"))
    loss = float(np.mean((predict(features)[:, 0] - target) ** 2))
    best = float(np.linalg.lstsq(np.c_[features, np.ones(len(target))], target, rcond=None)[1][0] / len(target))
    verdict = f"has a loss of {loss:.4f}, {loss / best - 1:.1%} above least squares on the pooled rows"
    if loss > best * (1 + _GOOD_EXCESS_LOSS):
        raise FedgeError(f"the exported model {verdict}")
    return {"loss": loss, "least_squares_loss": best, "verdict": verdict}


def _held_out_diagnoses(predict: Predict, folders: list[Path]) -> dict[str, Any]:
    rows = np.concatenate([np.loadtxt(folder / "test.csv", str, delimiter=",", skiprows=1) for folder in folders])
    accuracy = float((predict(rows[:, :-1].astype(np.float32)).argmax(1) == (rows[:, -1] == "malignant")).mean())
    if accuracy < _GOOD_DIAGNOSES:
        raise FedgeError(f"the exported model scores only {accuracy:.1%} on the held-out tumours")
    return {"accuracy": accuracy, "verdict": f"scores {accuracy:.1%} on held-out tumours"}


def _read_a_digit(predict: Predict, folder: Path) -> str:
    test = np.load(folder / "test.npz")
    return f"reads a held-out {test['labels'][0]} as a {predict(test['pixels'][:1]).argmax()}"


def _diagnose_a_tumour(predict: Predict, folder: Path) -> str:
    row = np.loadtxt(folder / "test.csv", str, delimiter=",", skiprows=1)[0]
    chance = predict(row[None, :-1].astype(np.float32))[0, 1]
    return f"gives a held-out {row[-1]} tumour a {chance:.0%} chance of being malignant"


def _foresee_a_progression(predict: Predict, folder: Path) -> str:
    rows = np.load(folder / "rows.npz")
    return f"predicts {predict(rows['features'][:1]).item():.2f} for a progression of {rows['progression'][0]:.2f}"


DEMOS = {
    "digits": Demo(3, "its own third of the digits", _held_out_accuracy, _read_a_digit),
    "trees": Demo(3, "its own third of the breast cancer data", _held_out_diagnoses, _diagnose_a_tumour),
    "gossip": Demo(5, "one age group of the diabetes patients", _against_least_squares, _foresee_a_progression),
}


def run_demo(name: str, out: Path) -> dict[str, Any]:
    if name not in DEMOS:
        raise BadInput(f"there is no demo {name!r}; {suggest(name, DEMOS)}")
    demo, files = DEMOS[name], read_job(starter.TEMPLATES / name)
    agents = [f"pi-{number}" for number in range(1, demo.agents + 1)]
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fedge-demo-") as scratch, LoopbackFleet(Path(scratch)) as fleet:
        note(f"Starting a coordinator on 127.0.0.1:{fleet.port}")
        fleet.start(COORDINATOR)
        data = [fleet.folder / "data" / agent for agent in agents]
        note(f"Enrolling {', '.join(agents)}, each with {demo.each_has}")
        for agent, folder in zip(agents, data, strict=True):
            fleet.enrol(agent, {files.job.dataset: folder}, share_logs=True)
            fleet.start(agent)
        starter.write_sample(name, *data)
        fleet.wait_until_online(*agents)
        job = job_view.follow(fleet.client.watch(fleet.client.submit(files.bundle, None)["id"]))
        for line in fleet.client.call("ReadLogs", job=job["id"]):
            if line["source"] != COORDINATOR:
                note(f"{line['source']}: {line['text']}")
        if job["state"] != "completed":
            raise FedgeError(job_view.headline(job))
        predictor = _promote(fleet, job["id"], agents[0])
        model = shutil.copyfile(predictor.path, out / "model.onnx")
        prediction = f"On {agents[0]}, fedge.Predictor({predictor.name!r}) {demo.show_off(predictor.predict, data[0])}."
        return {**job, "model": str(model), "prediction": prediction, **demo.judge(predictor.predict, data)}


def _promote(fleet: LoopbackFleet, job_id: str, agent: str) -> Predictor:
    note("Exporting to ONNX and promoting it. Each agent checks the file before it switches")
    promoted = fleet.client.call("PromoteModel", job=job_id, round="last")
    model = model_view.follow(fleet.client, promoted, promoted["version"])
    if any(number for state, number in model["progress"].items() if state != "running"):
        raise FedgeError(model_view.summary(model, promoted["version"]))
    note(model_view.progress(model["versions"][-1]))
    return Predictor(model["name"], fleet.folder / agent)
