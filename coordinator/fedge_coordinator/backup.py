"""A coordinator in one tar file, and back."""

import json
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
from fedge.worker.policy import APPROVED_FOLDER
from fedge_coordinator import config
from fedge_coordinator.cluster import credentials
from fedge_coordinator.cluster.credentials import Cluster
from fedge_coordinator.cluster.destination import Destination
from fedge_coordinator.installation import ADMIN_PROFILE, local_user, open_store
from fedge_coordinator.store import ledger, sqlite
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import Database, Outage
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.store.snapshot import snapshot
from fedge_coordinator.trust import authority

# In the order in which a restore puts them in place. Without the last, no coordinator starts.
_PARTS = ("blobs", APPROVED_FOLDER, ADMIN_PROFILE, config.FILE_NAME, sqlite.FILE_NAME, authority.FILE_NAME)
_SNAPSHOT_TRIES = 20
# A copy of the shared store, from just before a restore replaced it.
_FROM_CLUSTER = "from-cluster"


@dataclass(frozen=True)
class Restored:
    made: float
    # Revocations carried over from the state that was replaced; None if that could not be read.
    revoked_again: list[str] | None
    still_trusted: list[str]
    set_aside: Path | None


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
            for part in ("format", *_PARTS):
                source = (Path(name, "snapshot") if part in ("blobs", sqlite.FILE_NAME) else state_dir) / part
                if source.exists():
                    archive.add(source, part)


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
                revoked_again = _carry_over(current, restored.database)
                is_later = current and revoked_again is not None and MemberStore(current).audit(1)[0].time >= made
                _keep_privacy_spent(current if is_later else None, restored)
            members.note(local_user(), "restore", source.name)
            still_trusted = [member.name for member in members.all() if not member.revoked]
            if destination:
                destination.take(restored, state_dir, set_aside=state_dir / _FROM_CLUSTER)
        if destination:
            (staged / sqlite.FILE_NAME).unlink()
        return Restored(made, revoked_again, still_trusted, _swap_in(staged, state_dir))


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
                if entry.isfile() and parts[0] in ("format", *_PARTS) and ".." not in parts:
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


def _carry_over(current: Database | None, restored: Database) -> list[str] | None:
    """Keep what was revoked since the backup. Where that is unknown, no token from before can be trusted unspent."""
    members, later, usable, revoked_again = MemberStore(restored), None, {}, []
    with suppress(DBAPIError):
        # A coordinator set up anew knows nothing of what happened after the backup.
        if current and {each.id for each in MemberStore(current).all()} & {each.id for each in members.all()}:
            store = MemberStore(current)
            later, usable = store.all(), {token.id: token.uses_left for token in store.usable_tokens()}
    for token in members.usable_tokens():
        if usable.get(token.id) != token.uses_left:
            members.revoke_token(token.id, local_user())
    for member in later or ():
        known = members.get(member.id)
        if member.revoked and not (known and known.revoked):
            members.revoke(known or members.add(member, local_user(), "restore"), local_user())
            revoked_again.append(member.name)
    return None if later is None else revoked_again


def _keep_privacy_spent(later: Database | None, restored: BlobStore) -> None:
    """Where it is unknown how far a job got after the backup, it is charged as if it had run to its end."""
    with suppress(DBAPIError):
        if later:
            return ledger.carry_over(later, restored.database)
    jobs = JobStore(restored)
    for job in (job for job in jobs.all() if job.state not in ("completed", "aborted")):
        if not ledger.assume_released(restored.database, job.id, json.loads(job.settings)["rounds"]):
            jobs.set_state(job.id, "aborted", "it may have spent its privacy budget after the backup that was restored")
    return None


def _swap_in(staged: Path, state_dir: Path) -> Path | None:
    journals = (f"{sqlite.FILE_NAME}-{end}" for end in ("wal", "shm"))
    old = [state_dir / name for name in (*reversed(_PARTS), *journals, _FROM_CLUSTER)]
    set_aside = None
    if any(path.exists() for path in old):
        set_aside = Path(tempfile.mkdtemp(dir=state_dir, prefix=time.strftime("before-restore-%Y%m%d-")))
        for path in filter(Path.exists, old):
            path.rename(set_aside / path.name)
        sync(set_aside)
    for path in filter(Path.exists, (staged / part for part in _PARTS)):
        move_durably(path, state_dir / path.name)
    return set_aside
