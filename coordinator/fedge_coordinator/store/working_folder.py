"""Hidden folders for a command's drafts and snapshots, which do not pile up however the command ends."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

BACKUP, RESTORE = ".backup-", ".restore-"
_LOCK_FILE = ".in-use"


@contextmanager
def working_folder(parent: Path, prefix: str = BACKUP) -> Iterator[Path]:
    remove_abandoned(parent, prefix)
    with tempfile.TemporaryDirectory(dir=parent, prefix=prefix) as name, Path(name, _LOCK_FILE).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Made last, so that a folder that has anything else in it is locked for as long as its maker lives.
        (folder := Path(name, "files")).mkdir()
        yield folder


def remove_abandoned(parent: Path, *prefixes: str) -> None:
    for folder in (folder for prefix in prefixes for folder in parent.glob(f"{prefix}*") if not folder.is_symlink()):
        with suppress(OSError):
            if any(path.name != _LOCK_FILE for path in folder.iterdir()):
                with (folder / _LOCK_FILE).open("ab") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
