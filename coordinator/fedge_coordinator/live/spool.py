"""Where one job's updates wait to be reduced, and where its next model is written."""

import itertools
import os
import threading
from pathlib import Path


class Spool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._numbers = itertools.count()
        # A commit's thread turns the spool over while the event loop may be starting such an upload.
        self._lock = threading.Lock()
        self._spares: list[Path] = []
        # The assignments, by agent, whose uploads may go on into a later round.
        self.unfinished: dict[str, str] = {}
        # Uploads outlive a restart, so that they can resume. Each is named EXCHANGE-AGENT-DIGEST.
        self._uploads: dict[str, Path] = {}
        for path in folder.iterdir():
            if path.name.startswith("made-"):
                path.unlink()
            else:
                self._uploads[path.name.rpartition("-")[0]] = path

    def new_file(self) -> Path:
        return self.folder / f"made-{next(self._numbers)}"

    def upload(self, exchange: str, agent: str, digest: str) -> tuple[Path, Path | None]:
        """The agent's one file for this exchange and, if that is new, a spare to write over."""
        key = f"{exchange}-{agent}"
        with self._lock:
            before, self._uploads[key] = self._uploads.get(key), self.folder / f"{key}-{digest}"
            if before == self._uploads[key]:
                return before, None
            return self._uploads[key], before or (self._spares.pop() if self._spares else None)

    def turn_over(self) -> None:
        """After a commit: this round's uploads become the next one's spares, and all else goes."""
        with self._lock:
            kept = {self._uploads.get(f"{assignment}-{agent}") for agent, assignment in self.unfinished.items()}
            uploads, self._spares = set(self._uploads.values()), []
            self._uploads = {key: path for key, path in self._uploads.items() if path in kept}
            for path in set(self.folder.iterdir()) - kept:
                # A second link means that the store has taken the file.
                if path in uploads and path.stat().st_nlink == 1:
                    self._spares.append(path)
                else:
                    path.unlink()

    def used_bytes(self) -> int:
        return sum(entry.stat().st_blocks * 512 for entry in os.scandir(self.folder))
