"""Making a backup."""

import shutil
import tarfile
import tempfile
from pathlib import Path

from fedge.errors import FedgeError
from fedge.files import replacing
from fedge_coordinator.backup.archive import PARTS
from fedge_coordinator.cluster import credentials
from fedge_coordinator.installation import local_user, open_store
from fedge_coordinator.store import sqlite
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.store.snapshot import snapshot

_SNAPSHOT_TRIES = 20


def back_up(state_dir: Path, target: Path) -> None:
    """The file holds the certificate authority's key, so only its owner can read it. cluster.toml is left out."""
    with open_store(state_dir) as live, tempfile.TemporaryDirectory(dir=state_dir, prefix=".backup-") as name:
        MemberStore(live.database).note(local_user(), "backup", target.name)
        for tries_left in reversed(range(_SNAPSHOT_TRIES)):
            # A round may collect a file between the copy of the database and the link to that file.
            if not (missing := snapshot(live, Path(name, "snapshot"))):
                break
            shutil.rmtree(Path(name, "snapshot"))
            if not tries_left or credentials.load(state_dir):
                raise FedgeError(f"no backup was made: {missing[0]}. If jobs are running, pause them and try again")
        with replacing(target) as file, tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
            for part in ("format", *PARTS):
                source = (Path(name, "snapshot") if part in ("blobs", sqlite.FILE_NAME) else state_dir) / part
                if source.exists():
                    archive.add(source, part)
