"""Putting a backup in place."""

import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from fedge.daemon.state import lock_state_dir, prepare_state_dir
from fedge.errors import BadInput, FedgeError
from fedge.files import move_durably, sync
from fedge_coordinator.backup import archive
from fedge_coordinator.backup.archive import PARTS
from fedge_coordinator.backup.carrying_over import CarriedOver, carry_over
from fedge_coordinator.cluster import credentials
from fedge_coordinator.cluster.credentials import Cluster
from fedge_coordinator.cluster.destination import Destination
from fedge_coordinator.installation import local_user
from fedge_coordinator.store import sqlite
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import Database, Outage
from fedge_coordinator.store.embedded import MARK_FILE, check_mark
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.store.working_folder import RESTORE, working_folder
from fedge_coordinator.verification import verify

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
        staged = stack.enter_context(working_folder(state_dir, RESTORE))
        archive.unpack(source, staged)
        with _opened(staged, source) as restored:
            destination = stack.enter_context(Destination.claimed(cluster, staged)) if cluster else None
            members = MemberStore(restored.database)
            made = members.audit(1)[0].time
            with _what_is_replaced(state_dir, destination) as current:
                carried = carry_over(state_dir, current, restored, cluster)
            members.note(local_user(), "restore", source.name)
            if destination:
                destination.take(restored, state_dir, set_aside=state_dir / _FROM_CLUSTER)
        if destination:
            (staged / sqlite.FILE_NAME).unlink()
        # Half a swap would leave neither state in place.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGHUP})
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        return Restored(made, carried, _swap_in(staged, state_dir))


@contextmanager
def _what_is_replaced(state_dir: Path, destination: Destination | None) -> Iterator[Database | None]:
    """The database as it is before the restore; None if there is none that can be trusted."""
    current: Database | None = None
    with ExitStack() as stack:
        with suppress(FedgeError, DBAPIError, Outage):
            if destination and destination.is_set_up:
                current = destination.blobs.database
            elif (state_dir / sqlite.FILE_NAME).exists():
                present = stack.enter_context(closing(sqlite.Sqlite(state_dir / sqlite.FILE_NAME)))
                # An older copy would vouch that nothing has been revoked or spent since.
                check_mark(present, state_dir)
                current = present
            elif old := credentials.load(state_dir):
                current = stack.enter_context(closing(old.connect(state_dir).database))
        yield current


@contextmanager
def _opened(staged: Path, source: Path) -> Iterator[BlobStore]:
    """The unpacked backup, if it is sound."""
    refusal = f"{source} is damaged, and nothing was replaced"
    try:
        database = sqlite.Sqlite(staged / sqlite.FILE_NAME)
    except sqlite.NoDatabase:
        raise BadInput(f"{refusal}: its database cannot be read") from None
    with closing(database):
        if findings := verify(restored := BlobStore(database, staged), staged):
            raise BadInput(f"{refusal}: {findings[0].problem.replace(f'{staged}/', '')}")
        yield restored


def _swap_in(staged: Path, state_dir: Path) -> Path | None:
    journals = (f"{sqlite.FILE_NAME}-{end}" for end in ("wal", "shm"))
    old = [state_dir / name for name in (*reversed(PARTS), *journals, MARK_FILE, _FROM_CLUSTER)]
    set_aside = None
    if any(path.exists() for path in old):
        set_aside = Path(tempfile.mkdtemp(dir=state_dir, prefix=time.strftime("before-restore-%Y%m%d-")))
        for path in filter(Path.exists, old):
            path.rename(set_aside / path.name)
        sync(set_aside)
    for path in filter(Path.exists, (staged / part for part in PARTS)):
        move_durably(path, state_dir / path.name)
    return set_aside
