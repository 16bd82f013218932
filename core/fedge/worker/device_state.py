"""What a job keeps on a device from round to round: kept/JOB/ROUND, a file for each. Virtual agents keep it alike."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedge.files import make_folder, move_durably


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
