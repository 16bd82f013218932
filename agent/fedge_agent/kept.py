"""What a job keeps on the device from round to round: kept/JOB/ROUND, a safetensors file for each."""

import json
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fedge.files import make_folder, move_durably
from fedge.v1.fleet_pb2 import Assignment

# An ended job may be given more rounds, so the latest few keep all their state.
ENDED_JOBS_KEPT = 3
_MAX_HEADER_BYTES = 32 * 2**20


class Kept:
    def __init__(self, state_dir: Path, job_id: str) -> None:
        self._folder = state_dir / "kept" / job_id

    def save(self, written: Path, round_number: int) -> None:
        """Durable before the update is sent: once that counts, this is what the next round starts from."""
        make_folder(self._folder)
        move_durably(written, self._folder / str(round_number))

    def starting_point(self, assignment: Assignment) -> Path | None:
        """What was kept after the last round that counted. Training drops the rest, which can never count now."""
        if not self._folder.exists():
            return None
        rounds = sorted(int(path.name) for path in self._folder.iterdir())
        # After a restore the coordinator may name a round that is long gone here; the nearest then serves.
        nearest = max((number for number in rounds if number <= assignment.kept_round), default=min(rounds, default=0))
        chosen = nearest if assignment.kept_round else 0
        for number in rounds:
            if number != chosen and assignment.kind == "train":
                (self._folder / str(number)).unlink()
        return self._folder / str(chosen) if chosen else None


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
