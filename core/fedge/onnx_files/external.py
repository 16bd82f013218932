"""A model over ONNX's 2 GB travels as one file: its weights, then its graph, then the graph's length and a mark.

So it is stored, hashed and sent like any other, and becomes a graph with external data without a copy.
This file imports nothing heavy, and daemons may use it.
"""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from fedge.errors import FedgeError
from fedge.files import move_durably, write_durably

MODEL_NAME, DATA_NAME = "model.onnx", "model.onnx.data"
_MARK = b"\0fedge-external\0"
_TRAILER = struct.Struct(f"<Q{len(_MARK)}s")


def append_graph(weights: BinaryIO, graph: bytes) -> None:
    """`graph` looks for its tensors in DATA_NAME, where they lie as they do in `weights`."""
    weights.writelines([graph, _TRAILER.pack(len(graph), _MARK)])


def unpack(export: Path, target: Path) -> list[Path]:
    """Move an export to `target`, which may be itself, and return the files: `target`, and any `target`.data."""
    with export.open("rb") as file:
        end = file.seek(max(export.stat().st_size - _TRAILER.size, 0))
        length, mark = _TRAILER.unpack(file.read().rjust(_TRAILER.size))
        if mark != _MARK:
            move_durably(export, target)
            return [target]
        if length > end:
            raise FedgeError("the exported model is damaged; export it again")
        file.seek(end - length)
        graph = file.read(length)
    data = target.with_name(f"{target.name}.data")
    graph = graph if data.name == DATA_NAME else _pointed_at(graph, data.name)
    os.truncate(export, end - length)
    move_durably(export, data)
    write_durably(target, graph, data.stat().st_mode & 0o777)
    return [target, data]


def _pointed_at(graph: bytes, name: str) -> bytes:
    import onnx

    model = onnx.load_model_from_string(graph)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = name
    return bytes(model.SerializeToString())
