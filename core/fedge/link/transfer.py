"""Resumable transfers. The agent paces both directions, with about a second of data in flight.

So heartbeats and pings never queue for long on a slow link, the coordinator buffers little for each agent, and
nothing has a time-out that depends on a size.
"""

import errno
import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import grpc
from blake3 import blake3

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.files import open_in_place

_IN_FLIGHT = 4
_TARGET_SECONDS = 1.0
# Larger chunks are no faster, and gRPC holds several copies of each.
_SMALLEST_CHUNK, _LARGEST_CHUNK = 8 * 1024, 512 * 1024


class Corrupt(FedgeError):
    """Bytes do not match their digest."""


class Arrival:
    """A blob on its way into a file. What arrived in an earlier try is kept.

    Until the blob is whole, eight bytes after its end say how much of it is there. That lets it be written over a
    `spare` file, which is several times cheaper than having the kernel find new pages.
    """

    def __init__(self, path: Path, digest: str, size: int, spare: Path | None = None) -> None:
        self._blob, self._path, self._hasher = Blob(digest, size, path), path, blake3()
        is_new = not path.exists()
        if is_new and spare and spare.exists():
            spare.rename(path)
        self._file = open_in_place(path)
        try:
            self.offset = 0 if is_new else bytes_arrived(path, size)
            for chunk in self._blob.chunks(0, self.offset):
                self._hasher.update(chunk)
            self._mark()
        except OSError:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, data: bytes) -> None:
        if not data or self.offset + len(data) > self._blob.size:
            raise Corrupt("the payload is not of the size that was announced")
        if os.pwrite(self._file.fileno(), data, self.offset) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._hasher.update(data)
        self.offset += len(data)
        self._mark()

    def finish(self) -> Blob:
        # Nothing was synced on the way, so this is also what catches a file torn by a power cut.
        if self._hasher.hexdigest() != self._blob.digest:
            self._path.unlink()
            raise Corrupt("the payload does not match its digest")
        self._file.truncate(self._blob.size)
        return self._blob

    def _mark(self) -> None:
        os.pwrite(self._file.fileno(), self.offset.to_bytes(8), self._blob.size)


def bytes_arrived(path: Path, size: int) -> int:
    """Where an Arrival in this file would go on from."""
    if not path.exists():
        return 0
    mark = Blob("", size, path).read(size, 8)
    return min(int.from_bytes(mark) if mark else path.stat().st_size, size)


class Pacer:
    """Remembers, from one transfer to the next, how much the link carries."""

    def __init__(self) -> None:
        self._chunk = 2 * _SMALLEST_CHUNK

    @property
    def in_flight_bytes(self) -> int:
        return _IN_FLIGHT * self._chunk

    async def pump(
        self,
        call: "grpc.aio.StreamStreamCall[Any, Any]",
        start: int,
        size: int,
        request: Callable[[int, int], object],
        on_reply: Callable[[Any, int], None],
    ) -> None:
        """Send `request(offset, length)` for each chunk, hand on each reply with its length, and end the call."""
        flights: deque[tuple[int, float]] = deque()
        while start < size or flights:
            while start < size and len(flights) < _IN_FLIGHT:
                length = min(self._chunk, size - start)
                flights.append((length, time.monotonic()))
                await call.write(request(start, length))
                start += length
            reply = await read_reply(call)
            length, sent = flights.popleft()
            on_reply(reply, length)
            if flights:
                scale = min(4.0, _TARGET_SECONDS / max(time.monotonic() - sent, 1e-6))
                self._chunk = max(1, min(_LARGEST_CHUNK, int(length * scale)) // _SMALLEST_CHUNK) * _SMALLEST_CHUNK
        await call.done_writing()
        await call.read()


async def read_reply(call: "grpc.aio.StreamStreamCall[Any, Any]") -> Any:
    reply = await call.read()
    if reply is grpc.aio.EOF:
        raise ConnectionError("the coordinator closed the stream")
    return reply
