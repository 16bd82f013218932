"""Making a backup. It passes the checks of a restore before it takes the place of any earlier one."""

import shutil
import socket
import tarfile
from contextlib import closing
from pathlib import Path

from fedge.errors import BadInput, FedgeError
from fedge.files import move_durably
from fedge.text import listing
from fedge_coordinator.backup import archive
from fedge_coordinator.installation import local_user, open_store
from fedge_coordinator.store import sqlite
from fedge_coordinator.store.blobs import BlobStore, Damaged
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.store.snapshot import snapshot
from fedge_coordinator.store.working_folder import working_folder
from fedge_coordinator.verification import verify


def back_up(state_dir: Path, target: Path) -> list[str]:
    """Returns what was left out as damaged. Only its owner can read the file, which holds the authority's key."""
    target = _checked_target(target, state_dir)
    with open_store(state_dir) as live, working_folder(state_dir) as folder:
        MemberStore(live.database).note(local_user(), "backup", target.name)
        lacking = snapshot(live, folder)
        _copy_settings(state_dir, folder)
        left_out = _make_whole(folder, lacking, state_dir)
        # The folder may be shared with other machines, whose locks cannot be seen from here.
        with working_folder(target.parent, f".fedge-backup-{socket.gethostname()}-") as drafts:
            archive.pack(folder, drafts / target.name)
            move_durably(drafts / target.name, target)
    return left_out


def _checked_target(given: Path, state_dir: Path) -> Path:
    """Through any link, or the file that the link names would go stale."""
    target = given.resolve()
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise BadInput(f"cannot write {given}: give the name of an ordinary file, in a folder that exists")
    if target.is_relative_to(state_dir.resolve()) and target.exists() and not tarfile.is_tarfile(target):
        raise BadInput(f"{given} is one of the coordinator's own files; give the backup another name")
    return target


def _copy_settings(state_dir: Path, folder: Path) -> None:
    """cluster.toml is left out."""
    for part in {archive.FORMAT_FILE, *archive.PARTS} - set(archive.STORE_PARTS):
        if (state_dir / part).is_dir():
            shutil.copytree(state_dir / part, folder / part)
        elif (state_dir / part).exists():
            shutil.copy(state_dir / part, folder / part)


def _make_whole(folder: Path, lacking: list[Damaged], state_dir: Path) -> list[str]:
    with closing(sqlite.Sqlite(folder / sqlite.FILE_NAME)) as database:
        copy = BlobStore(database, folder)
        # The snapshot's files are links, and the user knows them by their own names.
        findings = [(each, str(each).replace(str(folder), str(state_dir))) for each in verify(copy, folder, lacking)]
        if needed := [text for finding, text in findings if not finding.leave_out]:
            raise FedgeError(f"no backup was made, and any earlier one is untouched: {listing(needed, 3, '; ')}")
        for leave_out in filter(None, (finding.leave_out for finding, _ in findings)):
            leave_out(copy)
    return [text for _, text in findings]
