"""Chooses how an export becomes int8: the fastest way that is shown to keep its answers."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedge.errors import BadInput, FedgeError
from fedge.onnx_files.quantise import quantise, quantise_dynamically, quantise_weights
from fedge.onnx_files.session import Feed
from fedge.serving.calibration import made_up, read_dataset
from fedge.serving.onnx_model import OnnxModel
from fedge.serving.samples import Samples, classes_of

# Less than this is not worth any loss, and may be the clock's noise.
_LEAST_SPEEDUP = 1.1
_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class Verdict:
    way: str
    # In points of `measure`: "accuracy", "changed answers" or "squared error".
    loss: float
    measure: str
    # 0 if the inputs were made up.
    samples: int
    # On one core of this machine, for one sample; None if it was not timed.
    speedup: float | None
    # Why each faster way was turned down.
    passed_over: list[str]


def make_int8(source: Path, target: Path, dataset: Path | None, max_loss: float) -> Verdict:
    """Raises FedgeError if no way keeps within `max_loss` points."""
    original = OnnxModel(source, cuda=False)
    if original.session.get_modelmeta().graph_name == "trees":
        raise BadInput("trees have no weights to round; export them without --int8")
    try:
        # Activations can only be judged on real data, but rounding weights does much the same to any input.
        calibrating, judging = read_dataset(original, dataset) if dataset else ([], made_up(original))
        judge, reasons = _Judge(original, judging, is_real=bool(dataset)), list[str]()
    except FedgeError as error:
        raise BadInput(f"--dataset: {error}" if dataset else f"{error}; give it real inputs with --dataset") from None
    samples = sum(len(each.places) for each in judging) if dataset else 0
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        for way, path, speedup in _candidates(source, Path(folder), calibrating, reasons):
            if (loss := judge.loss(OnnxModel(path, cuda=False))) <= max_loss:
                path.replace(target)
                return Verdict(way, loss, judge.measure, samples, speedup, reasons)
            shortfall = f"{loss:.2f} points worse in {judge.measure} on {samples or 'made-up'} samples"
            reasons.append(f"{way} int8 is {shortfall}, and --max-loss is {max_loss:g}")
    raise FedgeError(f"no int8 model was written: {'; '.join(dict.fromkeys(reasons))}")


def _candidates(
    source: Path, folder: Path, calibrating: Sequence[Samples], reasons: list[str]
) -> Iterator[tuple[str, Path, float | None]]:
    """The fastest first. Why any way is left out is added to `reasons`."""
    ways: dict[str, Callable[[Path, Path], None]] = {
        "static": partial(quantise, feeds=[each.feed for each in calibrating]),
        "dynamic": quantise_dynamically,
    }
    speedups = {}
    for way, make in ways.items() if calibrating else ():
        try:
            make(source, folder / way)
            speedups[way] = _speedup(source, folder / way, calibrating[0])
        except FedgeError as error:
            reasons.append(str(error))
    for way in sorted(speedups, key=lambda way: -speedups[way]):
        if speedups[way] >= _LEAST_SPEEDUP:
            yield way, folder / way, speedups[way]
        else:
            reasons.append(f"{way} int8 runs at {speedups[way]:.1f}x the speed here")
    try:
        quantise_weights(source, folder / "weights")
        yield "weights", folder / "weights", None
    except FedgeError as error:
        reasons.append(str(error))


class _Judge:
    """How much worse than the original a model is on some samples."""

    def __init__(self, original: OnnxModel, samples: Sequence[Samples], is_real: bool) -> None:
        self._samples, self._is_real, self._expected = samples, is_real, self._outputs(original, samples)
        labels, scores = [each.labels for each in samples if each.labels is not None], self._expected[0]
        self._labels = np.concatenate(labels) if labels else None
        classes = range(scores.shape[1] if [len(port.shape) for port in original.outputs] == [2] else 0)
        if len(classes) > 1 and self._labels is not None and np.isin(self._labels, classes).all():
            self.measure = "accuracy"
        else:
            self.measure = "changed answers" if is_real and classes_of(original) else "squared error"

    def loss(self, model: OnnxModel) -> float:
        actual = self._outputs(model, self._samples)
        if self.measure == "squared error":
            return 100 * max(map(self._squared_error, self._expected, actual))
        before, after = self._expected[0].argmax(1), actual[0].argmax(1)
        truth = before if self.measure == "changed answers" else self._labels
        return 100 * int((before == truth).sum() - (after == truth).sum()) / len(before)

    def _squared_error(self, expected: Any, actual: Any) -> float:
        """As a share of how much the output varies. On made-up inputs it may hardly vary, so there of its size."""
        finite = np.isfinite(expected)
        if not np.array_equal(finite, np.isfinite(actual)):
            return math.inf
        expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
        spread = expected - expected.mean(axis=0) if self._is_real else expected
        return float(np.square(actual - expected).sum() / max(np.square(spread).sum(), 1e-30))

    @staticmethod
    def _outputs(model: OnnxModel, samples: Sequence[Samples]) -> list[Any]:
        """For each output, a row for each sample."""
        batches = [[np.atleast_1d(output) for output in model.run(each.feed).values()] for each in samples]
        whole = (np.concatenate(parts, dtype=np.float64) for parts in zip(*batches, strict=True))
        return [output.reshape(len(output), -1) for output in whole]


def _speedup(original: Path, quantised: Path, samples: Samples) -> float:
    """In turns and by CPU time, so that other work on the machine does not decide it."""
    feed: Feed = samples.part(slice(1)).feed
    models = [OnnxModel(path, cuda=False, threads=1) for path in (original, quantised)]
    best, turns, deadline = [math.inf, math.inf], 0, time.thread_time() + _TIMING_SECONDS
    while (turns := turns + 1) <= 3 or time.thread_time() < deadline:
        for index, model in enumerate(models):
            started = time.thread_time()
            model.run(feed)
            best[index] = min(best[index], time.thread_time() - started)
    return best[0] / max(best[1], 1e-9)
