"""Frames on a provider's socket: two lengths, a JSON header, and the bytes of any arrays. Nothing is pickled.

A client sends {"input": name, "blocks": most} for each batch. The answer is a `Batch`, {"refused": true} or
{"failed": an exception's type}.
"""

import json
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from fedge.streams.group import Block

MAX_FRAME_BYTES = 2**28
_LENGTHS = struct.Struct("<II")


def frame(header: Any, body: bytes | bytearray = b"") -> bytes:
    text = json.dumps(header, separators=(",", ":")).encode()
    if len(text) + len(body) > MAX_FRAME_BYTES:
        raise OverflowError("a block is over the limit of 256 MiB")
    return b"".join((_LENGTHS.pack(len(text), len(body)), text, body))


def read_frame(receive_into: Callable[[memoryview], int], limit: int = MAX_FRAME_BYTES) -> tuple[Any, bytearray]:
    def exactly(size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (received := receive_into(rest)):
                raise EOFError
            rest = rest[received:]
        return data

    header_size, body_size = _LENGTHS.unpack(exactly(_LENGTHS.size))
    if header_size + body_size > limit:
        raise ValueError("the frame is too large")
    return json.loads(exactly(header_size)), exactly(body_size)


class Batch:
    """Blocks on their way out. Arrays of one form that follow each other travel as one array."""

    def __init__(self) -> None:
        self.body = bytearray()
        self._starts: list[int] = []
        self._ends: list[int] = []
        # Each is a form (dtype and shape) with a count, or None with a JSON value.
        self._runs: list[list[Any]] = []
        self._form: Any = None

    def add(self, block: Block) -> None:
        start, end, data = block
        if not isinstance(data, np.ndarray):
            self._form = None
            self._runs.append([None, json.dumps(data.item() if isinstance(data, np.generic) else data)])
        else:
            if (data.dtype, data.shape) != self._form:
                if data.dtype.kind not in "biufcUSMm":
                    raise TypeError("a block's array must hold plain numbers or text")
                self._form = data.dtype, data.shape
                self._runs.append([(data.dtype.str, data.shape), 0])
            self._runs[-1][1] += 1
            self.body += data.tobytes()
        self._starts.append(int(start))
        self._ends.append(int(end))

    def frame(self, is_last: bool) -> bytes:
        return frame({"starts": self._starts, "ends": self._ends, "runs": self._runs, "last": is_last}, self.body)


def blocks_of(header: Any, body: bytearray) -> list[Block]:
    data: list[Any] = []
    offset = 0
    for form, value in header["runs"]:
        if form is None:
            data.append(json.loads(value))
        else:
            arrays = np.frombuffer(body, form[0], value * math.prod(form[1]), offset).reshape(value, *form[1])
            data.extend(arrays)
            offset += arrays.nbytes
    return list(map(Block._make, zip(header["starts"], header["ends"], data, strict=True)))
