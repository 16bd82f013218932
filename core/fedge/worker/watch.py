"""What a daemon sees of a busy worker from outside: its steps, its CPU use and its memory."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from fedge.worker.steps import BOARD_BYTES, PHASE, STEPPED, STOP, Phase

# Less CPU than this between two looks is a timer ticking, not work.
_BUSY_CPU_SECONDS = 0.02
_MAX_PLACES = 10_000


class Watch:
    """The daemon's side of `steps`. It does not map the board, since the worker could then crash it."""

    def __init__(self, dataset: str | None, counts_memory: bool) -> None:
        self.board = os.memfd_create("steps")
        os.ftruncate(self.board, BOARD_BYTES)
        # As of the last look: how long there has been no step, how long no CPU use either, and how long the worker
        # has gone on with work that it was asked to stop.
        self.stepless_seconds = self.lifeless_seconds = self.overrun_seconds = 0.0
        self.memory, self.is_asked_to_stop = 0, False
        self._dataset, self._counts_memory = dataset and os.path.realpath(dataset), counts_memory
        self._looked_at, self._cpu_seconds, self._bytes_read = 0.0, 0.0, 0
        self._places: set[tuple[Path, str]] = set()

    def begin(self) -> None:
        self.stepless_seconds = self.lifeless_seconds = self.overrun_seconds = 0.0
        self._looked_at = time.monotonic()
        self._places.clear()
        if self.is_asked_to_stop:
            self.is_asked_to_stop = False
            os.pwrite(self.board, b"\0", STOP)

    def ask_to_stop(self) -> None:
        self.is_asked_to_stop = True
        os.pwrite(self.board, b"\1", STOP)

    def look(self, pid: int, is_frozen: bool) -> None:
        now = time.monotonic()
        passed, self._looked_at = now - self._looked_at, now
        if is_frozen:
            return
        board, family = os.pread(self.board, BOARD_BYTES, 0).ljust(BOARD_BYTES, b"\0"), _family(pid)
        if board[STEPPED]:
            os.pwrite(self.board, b"\0", STEPPED)
        has_used_cpu, has_read = self._measure(family)
        is_loading = has_read and board[PHASE] == Phase.READING
        has_stepped = board[STEPPED] or is_loading or self._has_moved_in_dataset(family)
        self.stepless_seconds = 0 if has_stepped else self.stepless_seconds + passed
        self.lifeless_seconds = 0 if has_stepped or has_used_cpu else self.lifeless_seconds + passed
        if self.is_asked_to_stop:
            is_getting_ready = has_stepped and board[PHASE] != Phase.STOPPABLE
            self.overrun_seconds = 0 if is_getting_ready else self.overrun_seconds + passed

    def close(self) -> None:
        os.close(self.board)

    def _measure(self, family: list[psutil.Process]) -> tuple[bool, bool]:
        """Whether it has used the CPU, and read anything, since the last look. Shared pages count once."""
        cpu_seconds, bytes_read, self.memory = 0.0, 0, 0
        for process in family:
            with suppress(psutil.Error):
                cpu_seconds += sum(process.cpu_times()[:4])
                self.memory += process.memory_full_info().pss if self._counts_memory else 0
            # Some kernels are built without these counters.
            with suppress(psutil.Error, AttributeError, OSError):
                bytes_read += process.io_counters().read_chars
        changes = abs(cpu_seconds - self._cpu_seconds) > _BUSY_CPU_SECONDS, bytes_read != self._bytes_read
        self._cpu_seconds, self._bytes_read = cpu_seconds, bytes_read
        return changes

    def _has_moved_in_dataset(self, family: list[psutil.Process]) -> bool:
        """Whether it is at a new place in the dataset's files. Polling one file over and over is no progress."""
        if not self._dataset:
            return False
        places = {place for process in family for place in _open_places(process.pid, self._dataset)}
        has_moved = not places <= self._places
        self._places = places if len(self._places) > _MAX_PLACES else places | self._places
        return has_moved


def _open_places(pid: int, root: str) -> Iterator[tuple[Path, str]]:
    """Open files and their positions. psutil would look at each file, and so hang on a mount that does."""
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if (path := link.readlink()).is_relative_to(root):
                    yield path, Path(f"/proc/{pid}/fdinfo/{link.name}").read_text().partition("\n")[0]


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        return [worker, *worker.children(recursive=True)]
    return []
