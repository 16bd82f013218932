"""The store in the state folder. A database that is not the one that was here is refused.

To go on with another would let revoked devices back in, and take the models for leftovers.
"""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError, OperationalError

from fedge.errors import FedgeError
from fedge.files import write_durably
from fedge.text import timestamp
from fedge_coordinator.store import sqlite
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import Database
from fedge_coordinator.store.tables import audit

# The number and time of the newest audit entry that has been seen in the database.
MARK_FILE = "fedge.db-seen"
HOW_TO_RESTORE = (
    "Nothing has been changed. Put the file back, with any fedge.db-wal, or run `fedge-coordinator restore BACKUP`"
)


@contextmanager
def open_embedded(state_dir: Path) -> Iterator[BlobStore]:
    try:
        database = sqlite.Sqlite(state_dir / sqlite.FILE_NAME)
    except sqlite.NoDatabase as error:
        raise sqlite.NoDatabase(f"{error}. {HOW_TO_RESTORE}") from None
    with closing(database):
        check_mark(database, state_dir)
        _leave_mark(database, state_dir)
        database.after_audit = partial(_leave_mark, database, state_dir)
        try:
            yield BlobStore(database, state_dir)
        except DBAPIError as error:
            raise _in_words(error, state_dir) from None


def check_mark(database: Database, state_dir: Path) -> None:
    if not (mark := _read_mark(state_dir)):
        return
    number, time = mark
    is_the_entry = (audit.c.id == number) & (audit.c.time == time)
    # Version 0.1.0 leaves the mark in place when it restores.
    is_a_later_restore = (audit.c.action == "restore") & (audit.c.time > time)
    try:
        is_there = database.rows(select(audit.c.id).where(is_the_entry | is_a_later_restore).limit(1))
    except DBAPIError as error:
        raise _in_words(error, state_dir) from None
    if not is_there:
        raise sqlite.NoDatabase(
            f"{state_dir / sqlite.FILE_NAME} is an older copy, or another coordinator's: it lacks what was done here "
            f"at {timestamp(time)}. {HOW_TO_RESTORE}. To use it all the same, delete {MARK_FILE} and revoke again "
            "whoever was revoked since"
        )


def _leave_mark(database: Database, state_dir: Path) -> None:
    """An older mark is as true, so a disk that is full stops nothing."""
    with suppress(OSError, DBAPIError):
        for newest in database.rows(select(audit.c.id, audit.c.time).order_by(audit.c.id.desc()).limit(1)):
            if _read_mark(state_dir) != tuple(newest):
                write_durably(state_dir / MARK_FILE, json.dumps(tuple(newest)).encode())


def _read_mark(state_dir: Path) -> tuple[int, float] | None:
    with suppress(FileNotFoundError, ValueError, TypeError):
        number, time = json.loads((state_dir / MARK_FILE).read_bytes())
        return int(number), float(time)
    return None


def _in_words(error: DBAPIError, state_dir: Path) -> FedgeError:
    cause = str(error.orig).splitlines()[0]
    if isinstance(error, OperationalError):
        return FedgeError(f"SQLite cannot read or write in {state_dir}: {cause}. See that its disk has room")
    return sqlite.NoDatabase(f"{state_dir / sqlite.FILE_NAME} is damaged ({cause}). {HOW_TO_RESTORE}")
