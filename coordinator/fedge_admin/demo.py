"""`fedge demo`: the whole main job on loopback, with real daemons, certificates and sandboxes."""

import os
import tempfile
from pathlib import Path
from typing import Any

from fedge.errors import FedgeError
from fedge_admin import job_view, starter
from fedge_admin.job_files import read_job
from fedge_admin.loopback import COORDINATOR, LoopbackFleet
from fedge_admin.output import note

AGENTS = ("pi-1", "pi-2", "pi-3")
_GOOD_ACCURACY = 0.95


def run_demo(out: Path) -> dict[str, Any]:
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fedge-demo-") as name, LoopbackFleet(Path(name)) as fleet:
        note(f"Starting a coordinator on 127.0.0.1:{fleet.port}")
        fleet.start(COORDINATOR)
        data = [fleet.folder / "data" / agent for agent in AGENTS]
        note(f"Enrolling {', '.join(AGENTS)}, each with its own third of the digits")
        for agent, folder in zip(AGENTS, data, strict=True):
            fleet.enrol(agent, {"digits": folder}, share_logs=True)
            fleet.start(agent)
        starter.write_digits(data)
        fleet.wait_until_online(*AGENTS)
        submitted = fleet.client.submit(read_job(starter.TEMPLATES / "digits").bundle, None)
        job = job_view.follow(fleet.client.watch(submitted["id"]))
        for line in fleet.client.call("ReadLogs", job=job["id"]):
            if line["source"] != COORDINATOR:
                note(f"{line['source']}: {line['text']}")
        if job["state"] != "completed":
            raise FedgeError(job_view.headline(job))
        note("Exporting to ONNX, and checking it against PyTorch")
        exported = fleet.client.export(job["id"], "onnx", "last", out / "model.onnx")
        accuracy = _held_out_accuracy(out / "model.onnx", data)
    if accuracy < _GOOD_ACCURACY:
        raise FedgeError(f"the exported model scores only {accuracy:.1%} on the held-out digits")
    return {**job, "model": exported["file"], "accuracy": accuracy}


def _held_out_accuracy(model: Path, folders: list[Path]) -> float:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    tests = [np.load(folder / "test.npz") for folder in folders]
    right = [session.run(None, {"input": test["pixels"]})[0].argmax(1) == test["labels"] for test in tests]
    return float(np.concatenate(right).mean())
