"""Keeps files from going while someone, in any process, may still be led to them by rows that have gone."""

import fcntl
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedge.files import make_folder

_RETRY_SECONDS = 1.0


class Holds:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._doomed: set[Path] = set()
        self._retry: threading.Timer | None = None

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Take it before reading the rows."""
        with self._opened() as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            yield

    def is_held(self) -> bool:
        with self._opened() as descriptor, suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        return True

    def is_doomed(self, path: Path) -> bool:
        with self._lock:
            return path in self._doomed

    def remove(self, paths: Iterable[Path]) -> None:
        """Now, or as soon as nobody holds. Their rows must be gone already."""
        with self._lock:
            self._doomed.update(paths)
            if self._doomed and not self.is_held():
                while self._doomed:
                    self._doomed.pop().unlink(missing_ok=True)
            elif self._doomed and not self._retry:
                self._retry = threading.Timer(_RETRY_SECONDS, self._try_again)
                self._retry.daemon = True
                self._retry.start()

    def _try_again(self) -> None:
        self._retry = None
        # What stays is an orphan, and goes at the next start.
        with suppress(OSError):
            self.remove(())

    @contextmanager
    def _opened(self) -> Iterator[int]:
        make_folder(self._folder)
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
