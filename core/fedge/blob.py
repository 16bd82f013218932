"""Immutable bytes named by their hash: in memory when small, in a file otherwise."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from io import BufferedWriter
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from fedge.files import open_in_place

# Up to this size a payload goes inline in its message and lives in the database. It is small enough not to hold
# up a heartbeat on a slow link.
INLINE_BYTES = 64 * 1024
CHUNK_BYTES = 1024 * 1024
# Up to this size a result stays in memory, and may go inline where the link is fast and the fleet small.
WHOLE_BYTES = CHUNK_BYTES - 8192


@dataclass(frozen=True, slots=True)
class Blob:
    digest: str
    size: int
    source: bytes | Path
    # Where in its file it begins; 0 for all but a `part`.
    start: int = 0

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
        with closing(BlobWriter(path)) as writer:
            for piece in pieces:
                writer.write(piece)
            return writer.finish()

    def part(self, start: int, stop: int) -> "Blob":
        """Those bytes, to be read and sent but not stored. They stay where they are."""
        if isinstance(self.source, bytes):
            return Blob.of(self.source[start:stop])
        hasher = blake3()
        for chunk in self.chunks(start, stop):
            hasher.update(chunk)
        return Blob(hasher.hexdigest(), stop - start, self.source, self.start + start)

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
            return os.pread(descriptor, length, self.start + offset)
        finally:
            os.close(descriptor)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        for offset in range(start, stop, CHUNK_BYTES):
            yield self.read(offset, min(CHUNK_BYTES, stop - offset))


class BlobWriter:
    """Makes a blob piece by piece. It uses `path` only if the blob turns out to be large."""

    def __init__(self, path: Path) -> None:
        self.size = 0
        self._path, self._head, self._hasher = path, bytearray(), blake3()
        self._file: BinaryIO | None = None

    def write(self, piece: bytes | memoryview) -> None:
        self._hasher.update(piece)
        self.size += len(piece)
        if not self._file and self.size > INLINE_BYTES:
            self._file = BufferedWriter(open_in_place(self._path))
            self._file.write(self._head)
        if self._file:
            self._file.write(piece)
        else:
            self._head += piece

    def finish(self) -> Blob:
        self.close()
        return Blob(self._hasher.hexdigest(), self.size, self._path if self._file else bytes(self._head))

    def close(self) -> None:
        if self._file and not self._file.closed:
            with self._file:
                self._file.truncate()
