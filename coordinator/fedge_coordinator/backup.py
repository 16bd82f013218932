"""A coordinator in one tar file, and back."""

import os
import shutil
import tarfile
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from fedge.blob import Blob
from fedge.daemon.state import check_state_dir, lock_state_dir, prepare_state_dir
from fedge.errors import BadInput, FedgeError
from fedge.files import move_durably, replacing, sync
from fedge_coordinator import config
from fedge_coordinator.installation import ADMIN_PROFILE, local_user, open_store
from fedge_coordinator.store import sqlite
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.trust import authority

# In the order in which a restore puts them in place. Without the last, no coordinator starts.
_PARTS = ("blobs", "approved", ADMIN_PROFILE, config.FILE_NAME, sqlite.FILE_NAME, authority.FILE_NAME)
_SNAPSHOT_TRIES = 20


@dataclass(frozen=True)
class Restored:
    made: float
    # Revocations carried over from the state that was replaced; None if that could not be read.
    revoked_again: list[str] | None
    still_trusted: list[str]
    set_aside: Path | None


def back_up(state_dir: Path, target: Path) -> None:
    """The file holds the certificate authority's key, so only its owner can read it."""
    with open_store(state_dir) as live, tempfile.TemporaryDirectory(dir=state_dir, prefix=".backup-") as name:
        MemberStore(live.database).note(local_user(), "backup", target.name)
        snapshot = next(
            filter(None, (_snapshot(live, state_dir, Path(name, str(n))) for n in range(_SNAPSHOT_TRIES))), None
        )
        if snapshot is None:
            raise FedgeError("model files are missing, or rounds outran the backup; pause the jobs and try again")
        with replacing(target) as file, tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
            for part in ("format", *_PARTS):
                source = (snapshot if part in ("blobs", sqlite.FILE_NAME) else state_dir) / part
                if source.exists():
                    archive.add(source, part)


def restore(source: Path, state_dir: Path) -> Restored:
    """Whatever `state_dir` held is moved into a folder inside it, not deleted."""
    prepare_state_dir(state_dir, "coordinator")
    with (
        lock_state_dir(state_dir, "coordinator"),
        tempfile.TemporaryDirectory(dir=state_dir, prefix=".restore-") as name,
    ):
        staged = Path(name)
        _unpack(source, staged)
        with open_store(staged) as restored:
            _verify(restored, source)
            members = MemberStore(restored.database)
            made = members.audit(1)[0].time
            revoked_again = _carry_over(state_dir, members)
            members.note(local_user(), "restore", source.name)
            still_trusted = [member.name for member in members.all() if not member.revoked]
        return Restored(made, revoked_again, still_trusted, _swap_in(staged, state_dir))


def _snapshot(live: BlobStore, state_dir: Path, folder: Path) -> Path | None:
    """A copy of the database with links to its files; None if a round collected one of them in between."""
    folder.mkdir()
    live.database.copy_to(folder / sqlite.FILE_NAME)
    with closing(sqlite.Sqlite(folder / sqlite.FILE_NAME)) as copy:
        for row in BlobStore(copy, folder).files():
            path = folder / "blobs" / row.file
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(state_dir / path.relative_to(folder), path)
            except FileNotFoundError:
                shutil.rmtree(folder)
                return None
    return folder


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
        path, digest = blobs.folder / row.file, row.digest
        if not path.exists() or Blob.from_file(path).digest != digest:
            raise BadInput(f"{source} is damaged: {path.parent.name}/{path.name} is missing or does not match its hash")


def _carry_over(state_dir: Path, members: MemberStore) -> list[str] | None:
    """Keep what was revoked since the backup. Where that is unknown, no token from before can be trusted unspent."""
    later, usable, revoked_again = None, {}, []
    try:
        if (state_dir / sqlite.FILE_NAME).exists():
            with open_store(state_dir) as current:
                store = MemberStore(current.database)
                # A coordinator set up anew knows nothing of what happened after the backup.
                if {member.id for member in store.all()} & {member.id for member in members.all()}:
                    later, usable = store.all(), {token.id: token.uses_left for token in store.usable_tokens()}
    except (FedgeError, DBAPIError):
        later = None
    for token in members.usable_tokens():
        if usable.get(token.id) != token.uses_left:
            members.revoke_token(token.id, local_user())
    for member in later or ():
        known = members.get(member.id)
        if member.revoked and not (known and known.revoked):
            members.revoke(known or members.add(member, local_user(), "restore"), local_user())
            revoked_again.append(member.name)
    return None if later is None else revoked_again


def _swap_in(staged: Path, state_dir: Path) -> Path | None:
    old = [state_dir / name for name in (*reversed(_PARTS), f"{sqlite.FILE_NAME}-wal", f"{sqlite.FILE_NAME}-shm")]
    set_aside = None
    if any(path.exists() for path in old):
        set_aside = Path(tempfile.mkdtemp(dir=state_dir, prefix=time.strftime("before-restore-%Y%m%d-")))
        for path in filter(Path.exists, old):
            path.rename(set_aside / path.name)
        sync(set_aside)
    for path in filter(Path.exists, (staged / part for part in _PARTS)):
        move_durably(path, state_dir / path.name)
    return set_aside
