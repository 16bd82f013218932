"""The file that a device keeps after a round: safetensors, stamped with its work and with a hash of each tensor."""

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Self

from blake3 import blake3

RESIDUAL = "transfer/residual"
# The stamp of a file that has been cut down to its private tensors, and so is in step with no work.
PRIVATE_ONLY = "private tensors only"

_MAX_HEADER_BYTES = 32 * 2**20
_COPY_BYTES = 2**20
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class RawTensor:
    dtype: str
    shape: list[int]
    data: memoryview

    def digest(self, name: str) -> str:
        return blake3(json.dumps([name, self.dtype, self.shape]).encode()).update(self.data).hexdigest(16)


@dataclass
class KeptFile:
    """Private tensors have their own names. All else is named under a prefix, such as "optimizer/"."""

    tensors: dict[str, RawTensor] = field(default_factory=dict)
    # Empty in a file from version 0.1.0, which has no hashes either.
    work: str = ""
    is_whole: bool = True

    @classmethod
    def read(cls, data: bytes | memoryview) -> Self:
        """Whatever is sound of a file that may be torn or damaged."""
        view = memoryview(data)
        start = 8 + int.from_bytes(view[:8], "little")
        try:
            entries = json.loads(bytes(view[8:start]))
            stamp = entries.pop("__metadata__", {})
            work, digests = stamp.pop("work", ""), stamp.values()
        except _MALFORMED:
            return cls(is_whole=False)
        tensors = {}
        for name, entry in entries.items():
            with suppress(*_MALFORMED):
                tensor = _tensor(entry, view[start:])
                if not digests or stamp[_hash_of(name)] == tensor.digest(name):
                    tensors[name] = tensor
        return cls(tensors, work, len(tensors) == max(len(entries), len(digests)))

    def write(self, file: BinaryIO) -> None:
        # Private tensors come first, where a tear is least likely to reach them.
        ordered = sorted(self.tensors.items(), key=lambda named: not is_private(named[0]))
        stamp = {"work": self.work} | {_hash_of(name): tensor.digest(name) for name, tensor in ordered}
        entries: dict[str, object] = {"__metadata__": stamp}
        end = 0
        for name, tensor in ordered:
            start, end = end, end + tensor.data.nbytes
            entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
        file.writelines([_header(entries), *(tensor.data for _, tensor in ordered)])


@dataclass(frozen=True)
class Contents:
    """A kept file's header, for a daemon, which must not hold the tensors in memory."""

    entries: dict[str, Any]
    stamp: dict[str, str]
    body_start: int

    @classmethod
    def read(cls, file: BinaryIO) -> Self:
        """Raises ValueError if it is damaged."""
        length = int.from_bytes(file.read(8), "little")
        try:
            entries = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
            stamp = dict(entries.pop("__metadata__", {}))
            ends = [int(end) for start, end in (entry["data_offsets"] for entry in entries.values()) if start >= 0]
        except _MALFORMED:
            raise ValueError("its header cannot be read") from None
        if 8 + length + max(ends, default=0) > file.seek(0, os.SEEK_END):
            raise ValueError("it is cut short")
        return cls(entries, stamp, 8 + length)

    def copy_without(self, dropped: Collection[str], source: BinaryIO, target: BinaryIO) -> None:
        """The hashes are copied too, so any damage is still noticed."""
        hashes = set(map(_hash_of, dropped))
        stamp = {key: value for key, value in self.stamp.items() if key not in hashes}
        stamp |= {"work": PRIVATE_ONLY} if set(dropped) - {RESIDUAL} else {}
        spans = {name: range(*entry["data_offsets"]) for name, entry in self.entries.items() if name not in dropped}
        entries: dict[str, object] = {"__metadata__": stamp}
        end = 0
        for name, span in spans.items():
            start, end = end, end + len(span)
            entries[name] = self.entries[name] | {"data_offsets": (start, end)}
        target.write(_header(entries))
        for span in spans.values():
            source.seek(self.body_start + span.start)
            for offset in span[::_COPY_BYTES]:
                target.write(source.read(min(_COPY_BYTES, span.stop - offset)))


def is_private(name: str) -> bool:
    return "/" not in name


def _header(entries: Mapping[str, object]) -> bytes:
    text = json.dumps(entries, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text


def _hash_of(name: str) -> str:
    return f"blake3 of {name}"


def _tensor(entry: Mapping[str, Any], body: memoryview) -> RawTensor:
    start, end = entry["data_offsets"]
    if not 0 <= start <= end <= len(body):
        raise ValueError("it is cut short")
    return RawTensor(entry["dtype"], entry["shape"], body[start:end])
