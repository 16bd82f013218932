"""Putting a backup in place."""

import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from fedge.blob import Blob
from fedge.daemon.state import check_state_dir, lock_state_dir, prepare_state_dir
from fedge.errors import BadInput, FedgeError
from fedge.files import move_durably, replacing, sync
from fedge_coordinator.backup.archive import PARTS
from fedge_coordinator.backup.carrying_over import CarriedOver, carry_over
from fedge_coordinator.cluster import credentials
from fedge_coordinator.cluster.credentials import Cluster
from fedge_coordinator.cluster.destination import Destination
from fedge_coordinator.installation import local_user, open_store
from fedge_coordinator.store import sqlite
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import Database, Outage
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.trust import authority

# A copy of the shared store, from just before a restore replaced it.
_FROM_CLUSTER = "from-cluster"


@dataclass(frozen=True)
class Restored:
    made: float
    carried: CarriedOver
    set_aside: Path | None


def restore(source: Path, state_dir: Path, cluster: Cluster | None = None) -> Restored:
    """Into `cluster`, or else the store that the folder has. What that held is set aside in the folder, not deleted."""
    prepare_state_dir(state_dir, "coordinator")
    cluster = cluster or credentials.load(state_dir)
    with ExitStack() as stack:
        stack.enter_context(lock_state_dir(state_dir, "coordinator"))
        staged = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=state_dir, prefix=".restore-")))
        _unpack(source, staged)
        destination = stack.enter_context(Destination.claimed(cluster, staged)) if cluster else None
        with open_store(staged) as restored:
            _verify(restored, source)
            members = MemberStore(restored.database)
            made = members.audit(1)[0].time
            with _what_is_replaced(state_dir, destination) as current:
                carried = carry_over(state_dir, current, restored)
            members.note(local_user(), "restore", source.name)
            if destination:
                destination.take(restored, state_dir, set_aside=state_dir / _FROM_CLUSTER)
        if destination:
            (staged / sqlite.FILE_NAME).unlink()
        return Restored(made, carried, _swap_in(staged, state_dir))


@contextmanager
def _what_is_replaced(state_dir: Path, destination: Destination | None) -> Iterator[Database | None]:
    """The database as it is before the restore; None if there is none that opens."""
    current: Database | None = None
    with ExitStack() as stack:
        with suppress(FedgeError, DBAPIError, Outage):
            if destination and destination.is_set_up:
                current = destination.blobs.database
            elif (state_dir / sqlite.FILE_NAME).exists():
                current = stack.enter_context(closing(sqlite.Sqlite(state_dir / sqlite.FILE_NAME)))
            elif old := credentials.load(state_dir):
                current = stack.enter_context(closing(old.connect(state_dir).database))
        yield current


def _unpack(source: Path, folder: Path) -> None:
    try:
        with tarfile.open(source) as archive:
            for entry in archive:
                parts = Path(entry.name).parts
                if entry.isfile() and parts[0] in ("format", *PARTS) and ".." not in parts:
                    (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
                    with replacing(folder / entry.name) as file:
                        shutil.copyfileobj(archive.extractfile(entry), file)  # type: ignore[arg-type]
    except (tarfile.TarError, EOFError) as error:
        raise BadInput(f"{source} is not a whole fedge backup: {str(error).splitlines()[0]}") from None
    if not all((folder / name).exists() for name in ("format", sqlite.FILE_NAME, authority.FILE_NAME)):
        raise BadInput(f"{source} is not a whole fedge backup")
    check_state_dir(folder, "coordinator")


def _verify(blobs: BlobStore, source: Path) -> None:
    for row in blobs.files():
        path, digest = blobs.path(row.file), row.digest
        if not path.exists() or Blob.from_file(path).digest != digest:
            raise BadInput(f"{source} is damaged: {path.parent.name}/{path.name} is missing or does not match its hash")


def _swap_in(staged: Path, state_dir: Path) -> Path | None:
    journals = (f"{sqlite.FILE_NAME}-{end}" for end in ("wal", "shm"))
    old = [state_dir / name for name in (*reversed(PARTS), *journals, _FROM_CLUSTER)]
    set_aside = None
    if any(path.exists() for path in old):
        set_aside = Path(tempfile.mkdtemp(dir=state_dir, prefix=time.strftime("before-restore-%Y%m%d-")))
        for path in filter(Path.exists, old):
            path.rename(set_aside / path.name)
        sync(set_aside)
    for path in filter(Path.exists, (staged / part for part in PARTS)):
        move_durably(path, state_dir / path.name)
    return set_aside
