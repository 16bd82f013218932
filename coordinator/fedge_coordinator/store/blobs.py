"""Named blobs, for any table that needs them. Small ones live in the database, and the others in files.

    saved = store.save(owner, version, {"model": blob})     # first the files are made durable
    with database.transaction() as connection:
        saved.add_to(connection)                            # then they commit, with the owner's own rows
        dropped = store.remove(connection, owner, blobs.c.version == old)
    store.discard(dropped)                                  # and only then do files go

Nothing is handed out unless it matches its hash. Backups, restores and the clearing of orphans cover whatever is stored
this way. All calls block.
"""

import errno
import logging
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select
from sqlalchemy.exc import DBAPIError

from fedge.blob import INLINE_BYTES, Blob
from fedge.errors import FedgeError
from fedge.files import make_folder, sync, write_durably
from fedge_coordinator.store import deletions
from fedge_coordinator.store.database import Database, Missing, has_no_room
from fedge_coordinator.store.holding import Holds
from fedge_coordinator.store.tables import blobs

log = logging.getLogger(__name__)

FOLDER_NAME = "blobs"

_ADD = insert(blobs)


class Key(NamedTuple):
    owner: str
    version: int
    name: str

    @classmethod
    def of(cls, row: Any) -> "Key":
        return cls(row.owner, row.version, row.name)

    def matches(self) -> ColumnElement[bool]:
        return (blobs.c.owner == self.owner) & (blobs.c.version == self.version) & (blobs.c.name == self.name)


class Damaged(FedgeError):
    """A blob is missing, or does not match its hash."""

    def __init__(self, key: Key, problem: str) -> None:
        super().__init__(problem)
        self.key = key


@dataclass(frozen=True)
class Saved:
    # As they can be read from now on, whatever becomes of their sources.
    blobs: dict[str, Blob]
    rows: list[dict[str, Any]]

    def add_to(self, connection: Connection) -> None:
        connection.execute(_ADD, self.rows)


class BlobStore:
    """An owner is a job's id, or any other name that is safe for a folder and cannot be taken for one."""

    def __init__(self, database: Database, state_dir: Path) -> None:
        self.database, self.folder = database, state_dir / FOLDER_NAME
        self.holds = Holds(self.folder)
        # Those that this process has found so.
        self.damaged: set[Key] = set()

    def save(self, owner: str, version: int, named: Mapping[str, Blob]) -> Saved:
        """A blob's file must be in the state folder, since it is linked and not copied."""
        saved = Saved({}, [])
        try:
            for name, blob in named.items():
                data = blob.read() if blob.size <= INLINE_BYTES else None
                file = self.keep(blob, plain_name(owner, version, name)) if data is None else None
                saved.blobs[name] = replace(blob, source=self.folder / file if file else data or b"")
                key = {"owner": owner, "version": version, "name": name}
                saved.rows.append({**key, "digest": blob.digest, "size": blob.size, "data": data, "file": file})
        except OSError:
            self.discard(row["file"] for row in saved.rows)
            raise
        return saved

    def get(self, owner: str, version: int, only: Collection[str] | None = None) -> dict[str, Blob]:
        """Each is in memory or in a file on this machine. It is hashed, or even downloaded, so name those needed."""
        chosen = select(blobs).where(blobs.c.owner == owner, blobs.c.version == version)
        with self.holds.hold():
            rows = self.database.rows(chosen if only is None else chosen.where(blobs.c.name.in_(only)))
            return {row.name: self._sound(row) for row in rows}

    def damage_of(self, key: Key) -> Damaged | None:
        """Of the copy that is durable. One that has been collected meanwhile has none."""
        with self.holds.hold():
            for row in self.database.rows(select(blobs).where(key.matches())):
                try:
                    self.check_durable(row) if row.file else _inline(row)
                except Missing as error:
                    return Damaged(key, str(error)) if self._exists(key) else None
        return None

    def remove(self, connection: Connection, owner: str, *conditions: ColumnElement[bool]) -> Sequence[str | None]:
        """What to `discard` once this transaction has committed."""
        files = connection.scalars(select(blobs.c.file).where(blobs.c.owner == owner, *conditions)).all()
        connection.execute(delete(blobs).where(blobs.c.owner == owner, *conditions))
        return files

    def discard(self, files: Iterable[str | None]) -> None:
        self.holds.remove(map(self.path, filter(None, files)))
        self.damaged -= {key for key in list(self.damaged) if not self._exists(key)}

    def delete(self, owners: Collection[str], delete_own_rows: Callable[[Connection], None]) -> None:
        """All that these owners have, in one transaction with their own rows."""
        try:
            dropped = self._delete_rows(owners, delete_own_rows)
        except DBAPIError as error:
            if not has_no_room(error):
                raise
            # Even deleting takes some room, and only these files can give it.
            self._empty_folders(owners)
            dropped = self._delete_rows(owners, delete_own_rows)
        self.discard(dropped)
        self._empty_folders(owners)
        self.database.reclaim()

    def keys(self) -> list[Key]:
        columns = blobs.c.owner, blobs.c.version, blobs.c.name
        return list(map(Key.of, self.database.rows(select(*columns).order_by(*columns))))

    def files(self) -> list[Any]:
        """The owner, version, name, digest, size and file of every blob that has a file."""
        columns = (blobs.c[name] for name in ("owner", "version", "name", "digest", "size", "file"))
        return self.database.rows(select(*columns).where(blobs.c.file.is_not(None)))

    def remove_orphans(self) -> None:
        """A kill between saving a file and its transaction leaves one behind, as does one just after a transaction."""
        make_folder(self.folder)
        files = (str(path.relative_to(self.folder)) for path in self.folder.glob("*/*"))
        self.holds.remove(map(self.path, self.orphans_among(files)))
        for folder in self.folder.glob("*"):
            with suppress(OSError):
                folder.rmdir()

    def orphans_among(self, files: Iterable[str]) -> set[str]:
        """Files that are further on than a kill could leave them show a database that has lost commits. They stay."""
        unknown = set(files) - {row.file for row in self.files()}
        newest = dict(self.database.rows(select(blobs.c.owner, func.max(blobs.c.version)).group_by(blobs.c.owner)))
        ahead = {_owner(file) for file in unknown if _version(file) > newest.get(_owner(file), 0) + 1}
        ahead -= deletions.all_ids(self.database)
        for owner in sorted(ahead):
            log.warning("keeping the files of %s, which are newer than the database", owner)
        return {file for file in unknown if _owner(file) not in ahead}

    def keep(self, blob: Blob, file: str) -> str:
        """Make a blob durable, and return the name under which that was done."""
        if self.holds.is_doomed(self.path(file)):
            file += f".{secrets.token_hex(4)}"
        path = self.path(file)
        make_folder(path.parent)
        if isinstance(blob.source, bytes):
            write_durably(path, blob.source)
            return file
        # Linked, not moved: the source may be an earlier round's blob that has not changed.
        path.unlink(missing_ok=True)
        os.link(blob.source, path)
        sync(path)
        sync(path.parent)
        return file

    def fetch(self, row: Any) -> Path:
        """Its file on this machine. Raises Missing unless that is sound."""
        path = self.path(row.file)
        try:
            found = Blob.from_file(path)
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(f"{path} is missing") from None
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EBADMSG, errno.EUCLEAN):
                raise
            raise Missing(f"{path} cannot be read ({error.strerror})") from None
        if (found.digest, found.size) != (row.digest, row.size):
            raise Missing(f"{path} does not match its hash")
        return path

    def check_durable(self, row: Any) -> None:
        self.fetch(row)

    def copy_out(self, row: Any, target: Path) -> None:
        """Give one of `files` another name in the state folder, which nothing collects."""
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.path(row.file), target)
        except FileNotFoundError:
            raise Missing(f"{self.path(row.file)} is missing") from None

    def check(self) -> None:
        """Raise an Outage if files could not be kept just now, as far as that can be told without trying."""

    def path(self, file: str) -> Path:
        # Whoever can write to the database must not reach the keys that lie beside this folder.
        if file.startswith("/") or ".." in file.split("/"):
            raise Missing(f"the database names a file outside {self.folder}")
        return self.folder / file

    def _delete_rows(self, owners: Collection[str], delete_own_rows: Callable[[Connection], None]) -> list[str | None]:
        with self.database.in_bulk(), self.database.transaction() as connection:
            delete_own_rows(connection)
            deletions.record(connection, owners)
            return [file for owner in owners for file in self.remove(connection, owner)]

    def _empty_folders(self, owners: Iterable[str]) -> None:
        for folder in map(self.path, owners):
            self.holds.remove(folder.glob("*"))
            with suppress(OSError):
                folder.rmdir()

    def _sound(self, row: Any) -> Blob:
        try:
            source = self.fetch(row) if row.file else _inline(row)
        except Missing as error:
            self.damaged.add(Key.of(row))
            raise Damaged(Key.of(row), str(error)) from None
        self.damaged.discard(Key.of(row))
        return Blob(row.digest, row.size, source)

    def _exists(self, key: Key) -> bool:
        return bool(self.database.rows(select(blobs.c.size).where(key.matches())))


def plain_name(owner: str, version: int, name: str) -> str:
    return f"{owner}/{version}-{name}"


def _owner(file: str) -> str:
    return file.partition("/")[0]


def _version(file: str) -> int:
    number = file.partition("/")[2].partition("-")[0]
    return int(number) if number.isdecimal() else 0


def _inline(row: Any) -> bytes:
    if not isinstance(row.data, bytes) or (len(row.data), Blob.of(row.data).digest) != (row.size, row.digest):
        raise Missing(f"its {row.name} in the database does not match its hash")
    return row.data
