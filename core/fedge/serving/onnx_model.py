"""One loaded ONNX file, which takes whatever can safely be made into its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge.errors import BadInput
from fedge.onnx_files.session import Feed, explained, metadata_of, open_session

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


@dataclass(frozen=True)
class Port:
    """An input or output. A free axis has a name in place of a size."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]

    @classmethod
    def of(cls, value: Any) -> "Port":
        kind = value.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple("any" if size is None else size for size in value.shape)
        return cls(value.name, np.dtype(_NUMPY_NAMES.get(kind, kind)), shape)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} ({', '.join(map(str, self.shape))})"

    def fits(self, shape: Sequence[int]) -> bool:
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(own, str) or own == size for own, size in pairs)

    def convert(self, value: Any) -> NDArray[Any]:
        """Floats may be rounded. Whole numbers must survive, so that pixels scaled to 0..1 never turn black."""
        try:
            given = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadInput(f"the model takes {self}, and this is no array: {error}") from None
        if given.dtype.kind in "biuf":
            with np.errstate(invalid="ignore", over="ignore"):
                converted = given.astype(self.dtype)
            if self.dtype.kind == "f" or np.array_equal(converted, given):
                return converted
        raise BadInput(f"the model takes {self}, which cannot hold these {given.dtype} values")


class OnnxModel:
    def __init__(self, path: Path, *, cuda: bool = True, threads: int | None = None) -> None:
        self.session = open_session(path, cuda=cuda, threads=threads)
        self.metadata = metadata_of(self.session)
        self.inputs = [Port.of(value) for value in self.session.get_inputs()]
        self.outputs = [Port.of(value) for value in self.session.get_outputs()]
        self._output_names = [port.name for port in self.outputs]

    def predict(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> Any:
        """An array if the model has one output, and otherwise a dictionary of them."""
        first = self.inputs[0]
        # The usual call, which should cost next to nothing.
        if len(arrays) == len(self.inputs) == 1 and not named and type(array := arrays[0]) is np.ndarray:
            feed = {first.name: array if array.dtype == first.dtype else first.convert(array)}
        else:
            feed = self._feed(arrays, named)
        try:
            answers = self.session.run(self._output_names, feed)
        except Exception:
            self._check_shapes(feed)
            with explained("the model cannot run on this input", BadInput):
                raise
        return answers[0] if len(answers) == 1 else dict(zip(self._output_names, answers, strict=True))

    def run(self, feed: Feed) -> Feed:
        """Every output, by name."""
        answer = self.predict((), feed)
        return answer if isinstance(answer, dict) else {self.outputs[0].name: answer}

    def _feed(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        if len(arrays) == 1 and isinstance(mapping := arrays[0], Mapping):
            arrays, named = (), {**mapping, **named}
        names = [port.name for port in self.inputs]
        if len(arrays) > len(names) or set(named) != set(names[len(arrays) :]):
            given = ", ".join([*["an array"] * len(arrays), *map(str, named)]) or "nothing"
            raise BadInput(f"the model takes {'; '.join(map(str, self.inputs))}. It was given {given}")
        values = {**dict(zip(names, arrays, strict=False)), **named}
        return {port.name: port.convert(values[port.name]) for port in self.inputs}

    def _check_shapes(self, feed: Mapping[str, NDArray[Any]]) -> None:
        for port in self.inputs:
            if not port.fits(shape := feed[port.name].shape):
                advice = "; for one sample, add the batch axis with array[None]" if port.fits((1, *shape)) else ""
                raise BadInput(f"the model takes {port}, not shape {shape}{advice}") from None
