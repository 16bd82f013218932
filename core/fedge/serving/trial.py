"""The worker that tries a promoted model on a device. Only scoring and a personal export run the job's code."""

import math
import pkgutil
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from fedge.errors import BadInput
from fedge.onnx_files.reference import Mismatch, Reference, verify
from fedge.onnx_files.session import Feed
from fedge.serving.onnx_model import OnnxModel
from fedge.worker.choice import read_job
from fedge.worker.runners import Scorer
from fedge.worker_messages import Fault, Files, Report, Request, Setup, WorkFailed

# Models that differ in any of these read a device's data differently, so one job's data cannot score both.
_MEANING = ("classes", "columns", "categories", "label", "inputs", "size")
# Other processors, and above all a GPU, round differently from the coordinator's.
_TOLERANCE = 1e-2
_CALIBRATION_BATCHES, _CALIBRATION_BYTES = 16, 32 * 2**20
_TURNS, _TURN_SECONDS, _TURN_CALLS = 5, 0.05, 20


class TrialRunner:
    def __init__(self, setup: Setup, progress: Callable[[int, int], None]) -> None:
        self._setup, self._progress = setup, progress
        self._models: dict[str, OnnxModel] = {}
        self._calibration: dict[str, _Sample] = {}

    def run(self, request: Request, inputs: Files, outputs: Files) -> Report:
        steps = {"verify": self._verify, "score": self._score, "time": self._time, "quantise": self._quantise}
        return steps.get(request.kind, lambda *given: self._scorer.run(*given))(request, inputs, outputs)

    def _verify(self, request: Request, inputs: Files, outputs: Files) -> Report:
        session, reference = self._open(request.options["model"]).session, Reference.decode(inputs["reference"].read())
        try:
            return Report(metrics={"largest_difference": verify(session, [reference], _TOLERANCE)})
        except Mismatch as error:
            raise Mismatch(f"here it does not give its reference outputs: {error}") from None

    def _score(self, request: Request, inputs: Files, outputs: Files) -> Report:
        model, sample = self._open(request.options["model"]), _Sample()
        if "like" in request.options and not _are_alike(model, self._open(request.options["like"])):
            return Report()

        def predict(arrays: list[Any], named: Mapping[str, Any]) -> list[Any]:
            try:
                answers = model.predict(arrays, named)
            except BadInput as error:
                raise WorkFailed(Fault.JOB, "it cannot run on this device's test data", str(error)) from None
            if request.options.get("calibrates"):
                given = {**dict(zip((port.name for port in model.inputs), arrays, strict=False)), **named}
                sample.offer({port.name: port.convert(given[port.name]) for port in model.inputs})
            return list(answers.values()) if isinstance(answers, dict) else [answers]

        self._calibration[request.options["model"]] = sample
        report, metric = self._scorer.score(predict, request, inputs), request.options["metric"]
        return Report(report.samples, {"score": report.metrics[metric]} if metric in report.metrics else {})

    def _time(self, request: Request, inputs: Files, outputs: Files) -> Report:
        """The models take turns, and each is given its fastest call, so that a busy device slows neither."""
        feed = {name: batch[:1] for name, batch in Reference.decode(inputs["reference"].read()).inputs.items()}
        models = {key: self._open(path) for key, path in request.options["models"].items()}
        takers = {key: model for key, model in models.items() if _takes(model, feed)}
        fastest = dict.fromkeys(takers, math.inf)
        for _ in range(_TURNS):
            for key, model in takers.items():
                fastest[key] = min(fastest[key], _fastest_call(model, feed))
        return Report(metrics=fastest)

    def _quantise(self, request: Request, inputs: Files, outputs: Files) -> Report:
        """Calibrated on batches that the model met when it was scored."""
        from fedge.onnx_files.quantise import quantise

        if (source := request.options["model"]) not in self._calibration:
            self._score(request, inputs, outputs)
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "int8.onnx")
            quantise(Path(source), target, self._calibration[source].feeds)
            with target.open("rb") as file:
                shutil.copyfileobj(file, outputs["result"])
        return Report()

    def _open(self, path: str) -> OnnxModel:
        if path not in self._models:
            self._models[path] = OnnxModel(Path(path), cuda=self._setup.device != "cpu", threads=self._setup.threads)
        return self._models[path]

    @cached_property
    def _scorer(self) -> Scorer:
        scorer: Scorer = pkgutil.resolve_name(read_job(self._setup).runner.scorer)(self._setup, self._progress)
        return scorer


class _Sample:
    """A few batches drawn evenly from a stream, which may well be sorted by class."""

    def __init__(self) -> None:
        self.feeds: list[Feed] = []
        self._seen, self._random = 0, random.Random(0)

    def offer(self, feed: Feed) -> None:
        room = min(_CALIBRATION_BATCHES, 1 + _CALIBRATION_BYTES // (1 + sum(a.nbytes for a in feed.values())))
        self._seen += 1
        if len(self.feeds) < room:
            self.feeds.append(feed)
        elif (place := self._random.randrange(self._seen)) < len(self.feeds):
            self.feeds[place] = feed


def _are_alike(one: OnnxModel, other: OnnxModel) -> bool:
    def form(model: OnnxModel) -> object:
        ports = [*model.inputs, *model.outputs]
        sizes = [[size if isinstance(size, int) else None for size in port.shape] for port in ports]
        return [(port.name, port.dtype) for port in ports], sizes, [model.metadata.get(key) for key in _MEANING]

    return form(one) == form(other)


def _takes(model: OnnxModel, feed: Feed) -> bool:
    try:
        model.predict((), feed)
    except BadInput:
        return False
    return True


def _fastest_call(model: OnnxModel, feed: Feed) -> float:
    times: list[float] = []
    while len(times) < _TURN_CALLS and sum(times) < _TURN_SECONDS:
        started = time.perf_counter()
        model.predict((), feed)
        times.append(time.perf_counter() - started)
    return min(times)
