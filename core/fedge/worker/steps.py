"""The worker's signs of progress, and the points at which withdrawn work stops.

They go on a board: three bytes that the worker and its forked children share with the daemon. So a step costs no
system call. There is one board for the process, as torch's hooks are the process's too.
"""

import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

# The board's bytes. The daemon clears the first when it looks, and sets the last.
STEPPED, PHASE, STOP = range(BOARD_BYTES := 3)

_FROM_READING = "fedge_from_reading"

_board: bytearray | mmap.mmap = bytearray(BOARD_BYTES)
_worker_pid = os.getpid()


class Phase(IntEnum):
    OTHER = 0
    READING = 1
    STOPPABLE = 2


class Withdrawn(BaseException):
    """Not an Exception, so that a loop which skips bad batches does not swallow it."""


def use_board(descriptor: int) -> None:
    global _board
    _board = mmap.mmap(descriptor, BOARD_BYTES)
    os.close(descriptor)
    sys.meta_path.insert(0, _ImportsAreSteps())


def step() -> None:
    _board[STEPPED] = 1
    if _board[STOP] and _board[PHASE] == Phase.STOPPABLE and _is_the_main_thread():
        raise Withdrawn


@contextmanager
def stoppable() -> Iterator[None]:
    """Around work that may be abandoned at any step, since the next request starts it from the beginning."""
    with _phase(Phase.STOPPABLE):
        step()
        yield


@contextmanager
def reading() -> Iterator[None]:
    """Around the loading of data. Any bytes read meanwhile are a step, and any error is the data's."""
    with _phase(Phase.READING):
        try:
            yield
        except (Exception, SystemExit) as error:
            blame_reading(error)
            raise
    step()


def blame_reading(error: BaseException) -> None:
    vars(error)[_FROM_READING] = True


def is_from_reading(error: BaseException) -> bool:
    return any(_FROM_READING in vars(each) for each in (error, error.__cause__) if each is not None)


@contextmanager
def _phase(phase: Phase) -> Iterator[None]:
    before, _board[PHASE] = _board[PHASE], phase
    try:
        yield
    finally:
        _board[PHASE] = before


def _is_the_main_thread() -> bool:
    return os.getpid() == _worker_pid and threading.current_thread() is threading.main_thread()


class _ImportsAreSteps:
    """A finder that finds nothing. Importing torch or its exporter can take minutes on a small device."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def find_spec(self, name: str, *_: object) -> None:
        if name not in self._seen:
            self._seen.add(name)
            _board[STEPPED] = 1
