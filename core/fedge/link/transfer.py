"""Resumable transfers. The agent paces both directions, with about a second of data in flight.

So heartbeats and pings never queue for long on a slow link, the coordinator buffers little for each agent, and
nothing has a time-out that depends on a size.
"""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import grpc

from fedge.blob import CHUNK_BYTES, Blob, hash_file
from fedge.errors import FedgeError

_IN_FLIGHT = 4
_TARGET_SECONDS = 1.0
_SMALLEST_CHUNK = 8 * 1024


class Corrupt(FedgeError):
    """Bytes do not match their digest."""


class Arrival:
    """A blob on its way into a file. Whatever the file holds from an earlier try is kept."""

    def __init__(self, path: Path, digest: str, size: int) -> None:
        self._blob = Blob(digest, size, path)
        self._path = path
        self._file = path.open("a+b")
        self._file.seek(0)
        self._hasher = hash_file(self._file)
        self.offset = self._file.tell()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, data: bytes) -> None:
        if not data or self.offset + len(data) > self._blob.size:
            raise Corrupt("the payload is not of the size that was announced")
        self._file.write(data)
        self._hasher.update(data)
        self.offset += len(data)

    def finish(self) -> Blob:
        # Nothing was synced on the way, so this is also what catches a file torn by a power cut.
        if self._hasher.hexdigest() != self._blob.digest:
            self._path.unlink()
            raise Corrupt("the payload does not match its digest")
        self._file.flush()
        return self._blob


class Pacer:
    """Remembers, from one transfer to the next, how much the link carries."""

    def __init__(self) -> None:
        self._chunk = 2 * _SMALLEST_CHUNK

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
                self._chunk = max(_SMALLEST_CHUNK, min(CHUNK_BYTES, int(length * scale)))
        await call.done_writing()
        await call.read()


async def read_reply(call: "grpc.aio.StreamStreamCall[Any, Any]") -> Any:
    reply = await call.read()
    if reply is grpc.aio.EOF:  # type: ignore[attr-defined]
        raise ConnectionError("the coordinator closed the stream")
    return reply
