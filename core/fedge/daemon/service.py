"""A daemon's life: signals, and readiness, status and watchdog messages for systemd."""

import asyncio
import ctypes
import gc
import os
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop

_libc = ctypes.CDLL(None)


def run_service(main: Coroutine[Any, Any, None]) -> None:
    """Run `main` until SIGTERM or SIGINT cancels it."""

    async def supervised() -> None:
        work = asyncio.ensure_future(main)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, _stop, work)
        with suppress(asyncio.CancelledError):
            await work

    reuse_chunk_memory()
    # Or each full collection would go through all that was imported, and stall the daemon for a tenth of a second.
    gc.freeze()
    uvloop.run(supervised())


async def report_to_systemd(status: Callable[[], str]) -> None:
    """Say that the daemon is ready, then feed the watchdog. This runs on the event loop, so a hang starves it."""
    if "NOTIFY_SOCKET" not in os.environ:
        return
    period = min(2.0, int(os.environ.get("WATCHDOG_USEC") or 10**7) / 4e6)
    _notify(f"READY=1\nSTATUS={status()}")
    while True:
        await asyncio.sleep(period)
        _notify(f"WATCHDOG=1\nSTATUS={' '.join(status().split())}")


def release_memory() -> None:
    """Give what transfers and rounds used back to the system."""
    _libc.malloc_trim(0)


def reuse_chunk_memory() -> None:
    # By default glibc maps and unmaps each 1 MiB chunk, and the page faults cost more than the encryption.
    m_trim_threshold, m_mmap_threshold, m_arena_max = -1, -3, -8
    for option, value in ((m_trim_threshold, 64 * 2**20), (m_mmap_threshold, 4 * 2**20), (m_arena_max, 1)):
        _libc.mallopt(option, value)


def _stop(work: asyncio.Future[None]) -> None:
    _notify("STOPPING=1")
    work.cancel()


def _notify(message: str) -> None:
    # One datagram is the whole protocol. systemd-python has no wheels, and a unit must start without a compiler.
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as manager:
            manager.sendto(message.encode(), "\0" + path[1:] if path.startswith("@") else path)
