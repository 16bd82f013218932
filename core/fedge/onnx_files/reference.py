"""Made-up inputs with the outputs that the trained model gives, to which any copy of its export can be held."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from fedge.errors import FedgeError
from fedge.onnx_files.session import Feed, Session, explained

# The largest difference allowed, as a share of an output's largest value.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2


class Mismatch(FedgeError):
    pass


@dataclass(frozen=True)
class Reference:
    inputs: Feed
    outputs: Feed

    def encode(self) -> bytes:
        sides = {"in": self.inputs, "out": self.outputs}
        return safetensors.numpy.save(
            {f"{side}/{name}": array.copy(order="C") for side, feed in sides.items() for name, array in feed.items()}
        )

    @classmethod
    def decode(cls, data: bytes) -> "Reference":
        arrays = safetensors.numpy.load(data)
        inputs, outputs = (
            {name.removeprefix(side): array for name, array in arrays.items() if name.startswith(side)}
            for side in ("in/", "out/")
        )
        return cls(inputs, outputs)


def verify(session: Session, references: Iterable[Reference], tolerance: float = _TOLERANCE) -> float:
    """The largest difference from the references. Raises Mismatch if it is too large."""
    largest = 0.0
    for reference in references:
        shapes = " and ".join(str(array.shape) for array in reference.inputs.values())
        with explained(f"onnxruntime cannot run the model on an input of shape {shapes}"):
            answers = session.run(list(reference.outputs), dict(reference.inputs))
        for (name, output), answer in zip(reference.outputs.items(), answers, strict=True):
            expected, actual = output.astype(np.float64), answer.astype(np.float64)
            finite = np.isfinite(expected)
            if expected.shape != actual.shape or not np.array_equal(finite, np.isfinite(actual)):
                difference = np.inf
            else:
                difference = np.abs(expected[finite] - actual[finite]).max(initial=0)
            allowed = _HALF_TOLERANCE if output.dtype == np.float16 else tolerance
            if difference > allowed * np.abs(expected[finite]).max(initial=1e-3):
                raise Mismatch(f"{name!r} differs by {difference:.3g} on an input of shape {shapes}")
            largest = max(largest, float(difference))
    return largest
