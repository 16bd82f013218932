"""What a running agent tells `fedge-agent status`, over a socket: a file would wear an SD card."""

import asyncio
import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


async def serve_status(state_dir: Path, status: Callable[[], dict[str, Any]]) -> None:
    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(json.dumps(status()).encode())
        writer.close()

    # A full disk must not keep the agent from starting.
    with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
        with _socket_path(state_dir) as path:
            Path(path).unlink(missing_ok=True)
            listener.bind(path)
        async with await asyncio.start_unix_server(answer, sock=listener) as server:
            await server.serve_forever()


def read_status(state_dir: Path) -> dict[str, Any] | None:
    """None if no agent is running there."""
    with _socket_path(state_dir) as path, socket.socket(socket.AF_UNIX) as client:
        client.settimeout(10)
        try:
            client.connect(path)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        with client.makefile() as reply:
            return dict(json.load(reply))


@contextmanager
def _socket_path(state_dir: Path) -> Iterator[str]:
    # A socket's path is limited to 107 bytes, and a state folder's is not.
    descriptor = os.open(state_dir, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/status.sock"
    finally:
        os.close(descriptor)
