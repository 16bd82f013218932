"""int8 copies of ONNX models."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

from onnxruntime import quantization

from fedge.errors import FedgeError
from fedge.serving.session import Feed, first_line


def quantise(source: Path, target: Path, feeds: Iterable[Feed]) -> None:
    """Static int8, with each activation's range taken from `feeds`. The caller judges what comes out."""
    logging.getLogger().setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "model.onnx")
        copy.write_bytes(source.read_bytes())
        try:
            quantization.quantize_static(
                copy, target, _Reader(feeds), per_channel=True, activation_type=quantization.QuantType.QUInt8
            )
        except (ValueError, RuntimeError) as error:
            raise FedgeError(f"this model cannot be quantised: {first_line(error)}") from None


class _Reader:
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)
