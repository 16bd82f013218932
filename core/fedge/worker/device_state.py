"""What a job keeps on a device from round to round: kept/JOB/ROUND, a file for each. Virtual agents keep it alike."""

import json
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedge.files import make_folder, move_durably

# An ended job may be given more rounds, so the latest few keep all their state.
ENDED_JOBS_KEPT = 3
_MAX_HEADER_BYTES = 32 * 2**20


@dataclass(frozen=True)
class StartingPoint:
    path: Path | None
    is_out_of_step: bool = False
    # The next nearest file, for any private tensors that turn out to be damaged in the first.
    spare: Path | None = None

    @property
    def inputs(self) -> dict[str, Path]:
        """For a worker."""
        return {name: path for name, path in (("kept", self.path), ("kept_spare", self.spare)) if path}


class DeviceState:
    def __init__(self, state_dir: Path, job_id: str) -> None:
        self._folder = state_dir / "kept" / job_id

    def save(self, written: Path, round_number: int, move: Callable[[Path, Path], object] = move_durably) -> None:
        """Durable before the update is sent: once that counts, this is what the next round starts from."""
        make_folder(self._folder)
        move(written, self._folder / str(round_number))

    def starting_point(self, kept_round: int, is_exact: bool = True) -> StartingPoint:
        """What was kept after that round or, unless it `is_exact`, after the latest round up to it.

        Where there is no such file, as after a restore, the nearest still has the private tensors.
        """
        if not kept_round:
            return StartingPoint(None)
        files = self._files()
        if not files:
            return StartingPoint(None, is_out_of_step=True)
        nearest, *others = sorted(files, key=lambda number: (number > kept_round, abs(number - kept_round)))
        is_out_of_step = nearest != kept_round if is_exact else nearest > kept_round
        return StartingPoint(files[nearest], is_out_of_step, files[others[0]] if others else None)

    def keep_only(self, start: StartingPoint) -> None:
        """Once training from there has ended, and before what it wrote is saved. No other can ever count now."""
        for path in self._files().values():
            if path != start.path:
                path.unlink()

    def _files(self) -> dict[int, Path]:
        if not self._folder.is_dir():
            return {}
        numbered = (path for path in self._folder.iterdir() if path.name.isdecimal())
        return {int(path.name): path for path in numbered if path.is_file() and os.access(path, os.R_OK)}


def collect_kept(state_dir: Path, unfinished: Collection[str]) -> None:
    """Private tensors exist nowhere else, so they are never collected. Residuals and optimiser state are."""
    ended = [folder for folder in (state_dir / "kept").glob("*") if folder.name not in unfinished]
    for folder in sorted(ended, key=lambda folder: folder.stat().st_mtime)[:-ENDED_JOBS_KEPT]:
        if not any(map(_has_private_tensors, folder.iterdir())):
            shutil.rmtree(folder, ignore_errors=True)


def _has_private_tensors(path: Path) -> bool:
    """All else is named under a prefix, such as "optimizer/". In doubt, it has."""
    with suppress(OSError, ValueError, TypeError, RecursionError), path.open("rb") as file:
        names = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))
        return any("/" not in name for name in names if name != "__metadata__")
    return True
