"""The file that a device keeps after a round: safetensors, stamped with its work and with a hash of each tensor."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Self

from blake3 import blake3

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
        header = json.dumps(entries, separators=(",", ":")).encode()
        file.writelines([len(header).to_bytes(8, "little"), header, *(tensor.data for _, tensor in ordered)])


def is_private(name: str) -> bool:
    return "/" not in name


def _hash_of(name: str) -> str:
    return f"blake3 of {name}"


def _tensor(entry: Mapping[str, Any], body: memoryview) -> RawTensor:
    start, end = entry["data_offsets"]
    if not 0 <= start <= end <= len(body):
        raise ValueError("it is cut short")
    return RawTensor(entry["dtype"], entry["shape"], body[start:end])
