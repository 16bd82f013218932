"""A model's outputs as labels, scores and values that JSON can hold."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge.errors import FedgeError
from fedge.serving.onnx_model import OnnxModel
from fedge.serving.samples import Samples, classes_of


def answers(model: OnnxModel, samples: Samples, top: int) -> Iterator[dict[str, Any]]:
    """Each sample's place, and its "label", "score" and `top` "scores", its "value", or else the raw "outputs"."""
    outputs, classes = model.run(samples.feed), classes_of(model)
    if any(output.shape[:1] != (len(samples.places),) for output in outputs.values()):
        raise FedgeError("the model does not give a row for each sample; call it through fedge.Predictor")
    first = next(iter(outputs.values()))
    rankings = _rankings(_probabilities(first, model.metadata.get("output", "")), classes, top) if classes else {}
    values = _plain(first.reshape(-1)) if len(outputs) == first[0].size == 1 else None
    # A task of the user's own need not say what its output means.
    may_be_classes = len(outputs) == 1 and first.ndim == 2 and not classes and "output" not in model.metadata
    for row, place in enumerate(samples.places):
        if scores := rankings.get(row):
            label = next(iter(scores))
            yield {**place, "label": label, "score": scores[label], "scores": scores}
        elif values:
            yield {**place, "value": values[row]}
        else:
            raw = {name: _plain(output[row]) for name, output in outputs.items()}
            yield {**place, **({"largest": int(first[row].argmax())} if may_be_classes else {}), "outputs": raw}


def _rankings(shares: NDArray[Any], classes: list[str], top: int) -> dict[int, dict[str, float]]:
    """The likeliest classes of each row whose shares are all finite."""
    best = np.argsort(-shares, kind="stable")[:, :top]
    names, scores = np.array(classes, object)[best].tolist(), np.take_along_axis(shares, best, 1).tolist()
    finite = np.flatnonzero(np.isfinite(shares).all(axis=1)).tolist()
    return {row: dict(zip(names[row], scores[row], strict=True)) for row in finite}


def _probabilities(output: NDArray[Any], description: str) -> NDArray[Any]:
    values = output.astype(np.float64)
    if "logit" not in description and values.min() >= 0 and np.allclose(values.sum(axis=1), 1, atol=1e-3):
        return values
    with np.errstate(invalid="ignore"):
        powers = np.exp(values - values.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def _plain(values: Any) -> Any:
    return np.where(np.isfinite(values), np.asarray(values).astype(object), np.array(None)).tolist()
