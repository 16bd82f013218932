"""The files of one run. Those that a round is done with are written over by the next."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fedge.blob import Blob


class Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder, self._numbers = folder, itertools.count()
        # Each file in use, and what it may be a spare for afterwards.
        self._in_use: dict[Path, str | None] = {}
        self._spares: dict[str, list[Path]] = defaultdict(list)
        self._written: dict[str, Blob] = {}

    def new_file(self) -> Path:
        path = self.folder / str(next(self._numbers))
        self._in_use[path] = None
        return path

    def output(self, purpose: str) -> Path:
        """For a worker to write over. That costs least in a file of the same size, so one of the same `purpose`."""
        path = self._spares[purpose].pop() if self._spares[purpose] else self.new_file()
        self._in_use[path] = purpose
        return path

    def on_disk(self, blob: Blob) -> Blob:
        if isinstance(blob.source, bytes) and blob.digest not in self._written:
            self._written[blob.digest] = replace(blob, source=blob.as_file(self.new_file()))
        return self._written.get(blob.digest, blob)

    def keep_only(self, blobs: Iterable[Blob]) -> None:
        self._written = {}
        for path in self._in_use.keys() - {blob.source for blob in blobs if isinstance(blob.source, Path)}:
            if purpose := self._in_use.pop(path):
                self._spares[purpose].append(path)
            else:
                path.unlink(missing_ok=True)
