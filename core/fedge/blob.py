"""Immutable bytes named by their hash: in memory when small, in a file otherwise."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

# Up to this size a payload rides in its message and lives in the database. It is small enough not to hold
# up a heartbeat on a slow link.
INLINE_BYTES = 64 * 1024
CHUNK_BYTES = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Blob:
    digest: str
    size: int
    source: bytes | Path

    @classmethod
    def of(cls, data: bytes) -> "Blob":
        return cls(blake3(data).hexdigest(), len(data), data)

    @classmethod
    def from_file(cls, path: Path) -> "Blob":
        # Not memory-mapped: mapped pages would count against a small device's memory.
        with path.open("rb", buffering=0) as file:
            return cls(hashlib.file_digest(file, blake3).hexdigest(), file.tell(), path)  # type: ignore[type-var]

    @classmethod
    def write(cls, pieces: Iterable[bytes | memoryview], path: Path) -> "Blob":
        """Collect `pieces`, in `path` if they turn out to be large."""
        rest, head = iter(pieces), bytearray()
        for piece in rest:
            head += piece
            if len(head) > INLINE_BYTES:
                break
        else:
            return cls.of(bytes(head))
        hasher = blake3(head)
        with path.open("wb") as file:
            file.write(head)
            for piece in rest:
                hasher.update(piece)
                file.write(piece)
            return cls(hasher.hexdigest(), file.tell(), path)

    def as_file(self, spare: Path) -> Path:
        """Its own file, or `spare` with its bytes in it."""
        if isinstance(self.source, Path):
            return self.source
        spare.write_bytes(self.source)
        return spare

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        length = self.size - offset if length is None else length
        if isinstance(self.source, bytes):
            return self.source[offset : offset + length]
        # Opened for each read, so that a round with thousands of updates needs one descriptor.
        descriptor = os.open(self.source, os.O_RDONLY)
        try:
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        for offset in range(start, stop, CHUNK_BYTES):
            yield self.read(offset, min(CHUNK_BYTES, stop - offset))
