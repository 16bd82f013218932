"""The data owner's side of a remote input."""

import errno
import logging
import socket
import socketserver
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fedge.errors import FedgeError
from fedge.streams import wire
from fedge.streams.group import Block

Source = Callable[[], Iterable[Block]] | Iterable[Block]

_MOST_BLOCKS, _FULL_BYTES, _MAX_REQUEST_BYTES = 2**14, 2**20, 4096
# A slow source's blocks go out as they come, rather than wait for a full batch.
_FULL_SECONDS = 0.1


def serve(path: str | Path, inputs: Mapping[str, Source], mode: int = 0o660) -> None:
    """Serve `inputs`, and nothing else, on a Unix socket until the process ends. `mode` says who may connect.

    An input is read several times, so it is a list of blocks or a function that yields them.
    """
    with Server(Path(path), inputs, mode) as server:
        server.serve_forever()


class Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, path: Path, inputs: Mapping[str, Source], mode: int = 0o660) -> None:
        for name, source in inputs.items():
            if isinstance(source, Iterator):
                raise FedgeError(f"the input {name!r} could be read only once; give a list, or a function that yields")
        self.inputs, self._path, self._mode = inputs, path, mode
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                # A process that was killed leaves its socket behind.
                if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                    path.unlink()
        try:
            super().__init__(str(path), _Connection)
        except OSError as error:
            raise FedgeError(f"cannot serve on {path}: {error.strerror or error}") from None

    def server_activate(self) -> None:
        # Before it listens, so that nobody connects under the umask's mode.
        self._path.chmod(self._mode)
        super().server_activate()


class _Connection(socketserver.BaseRequestHandler):
    """Reads one input from its start."""

    server: Server
    _blocks: Iterator[Block] | None = None

    def handle(self) -> None:
        with suppress(EOFError, OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            while True:
                request, _ = wire.read_frame(self.request.recv_into, _MAX_REQUEST_BYTES)
                self.request.sendall(self._answer(request["input"], min(int(request["blocks"]), _MOST_BLOCKS)))

    def _answer(self, name: str, most: int) -> bytes:
        if name not in self.server.inputs:
            return wire.frame({"refused": True})
        batch, full_at = wire.Batch(), time.monotonic() + _FULL_SECONDS
        try:
            if self._blocks is None:
                source = self.server.inputs[name]
                self._blocks = iter(source() if callable(source) else source)
            for number, block in enumerate(self._blocks, start=1):
                batch.add(block)
                if number >= most or len(batch.body) >= _FULL_BYTES or time.monotonic() > full_at:
                    return batch.frame(is_last=False)
            return batch.frame(is_last=True)
        except Exception as error:
            # Its text may quote data, so that stays with the owner.
            logging.getLogger(__name__).exception("the input %r failed", name)
            return wire.frame({"failed": type(error).__name__})
