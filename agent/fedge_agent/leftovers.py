"""What ended jobs leave under kept/. Private tensors exist nowhere else, so they stay until the job is deleted."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from fedge.files import replacing
from fedge.worker.kept_file import RESIDUAL, Contents, is_private
from fedge_agent.job_folder import SAFE_ID

# An ended job may be given more rounds, so the latest few keep their controls and momentum.
ENDED_JOBS_KEPT = 3


def kept_jobs(state_dir: Path) -> list[str]:
    return [folder.name for folder in state_dir.glob("kept/*") if SAFE_ID.fullmatch(folder.name)]


def remove_jobs(state_dir: Path, job_ids: Collection[str]) -> None:
    for folder in state_dir.glob("kept/*"):
        if folder.name in job_ids:
            shutil.rmtree(folder, ignore_errors=True)


def trim_ended_jobs(state_dir: Path, unfinished: Collection[str]) -> None:
    ended = [folder for folder in state_dir.glob("kept/*") if folder.name not in unfinished]
    for age, folder in enumerate(sorted(ended, key=_last_written, reverse=True)):
        for path in list(folder.glob("*")):
            # In doubt, it has private tensors. On a full disk, the next try may find room.
            with suppress(OSError, ValueError, TypeError):
                _trim(path, is_recent=age < ENDED_JOBS_KEPT)
        with suppress(OSError):
            folder.rmdir()


def _trim(path: Path, is_recent: bool) -> None:
    # The draft of a trim that was cut short.
    if path.name.startswith("."):
        return path.unlink()
    with path.open("rb") as source:
        contents, written = Contents.read(source), path.stat().st_mtime
        dropped = [name for name in contents.entries if name == RESIDUAL or not (is_recent or is_private(name))]
        if not is_recent and len(dropped) == len(contents.entries):
            path.unlink()
        elif dropped:
            with replacing(path) as target:
                contents.copy_without(dropped, source, target)
            os.utime(path, (written, written))
    return None


def _last_written(folder: Path) -> float:
    with suppress(OSError):
        return max((path.stat().st_mtime for path in folder.iterdir()), default=0)
    return 0
