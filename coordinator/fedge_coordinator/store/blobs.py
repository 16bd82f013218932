"""Named blobs, for any table that needs them. Small ones live in the database, and the others in files.

    saved = store.save(owner, version, {"model": blob})     # first the files are made durable
    with database.transaction() as connection:
        saved.add_to(connection)                            # then they commit, with the owner's own rows
        dropped = store.remove(connection, owner, old_version)
    store.discard(dropped)                                  # and only then do files go

Backups, restores and the clearing of orphans cover whatever is stored this way. All calls block.
"""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, delete, insert, select

from fedge.blob import INLINE_BYTES, Blob
from fedge.files import make_folder, sync, write_durably
from fedge_coordinator.store.database import Database, Missing
from fedge_coordinator.store.tables import blobs

FOLDER_NAME = "blobs"

_ADD = insert(blobs)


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
        """Each is in memory or in a file on this machine. That may take a download, so name those that are needed."""
        chosen = select(blobs).where(blobs.c.owner == owner, blobs.c.version == version)
        return {
            row.name: Blob(row.digest, row.size, self.fetch(row) if row.file else row.data)
            for row in self.database.rows(chosen if only is None else chosen.where(blobs.c.name.in_(only)))
        }

    def remove(self, connection: Connection, owner: str, version: int) -> Sequence[str | None]:
        """What to `discard` once this transaction has committed."""
        chosen = delete(blobs).where(blobs.c.owner == owner, blobs.c.version == version)
        return connection.scalars(chosen.returning(blobs.c.file)).all()

    def discard(self, files: Iterable[str | None]) -> None:
        for file in filter(None, files):
            self.path(file).unlink(missing_ok=True)

    def files(self) -> list[Any]:
        """The owner, version, name, digest, size and file of every blob that has a file."""
        columns = (blobs.c[name] for name in ("owner", "version", "name", "digest", "size", "file"))
        return self.database.rows(select(*columns).where(blobs.c.file.is_not(None)))

    def remove_orphans(self) -> None:
        """A kill between saving a file and its transaction leaves one behind."""
        for path in set(self.folder.glob("*/*")) - {self.folder / row.file for row in self.files()}:
            path.unlink()

    def keep(self, blob: Blob, file: str) -> str:
        """Make a blob durable, and return the name under which that was done."""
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
        return self.path(row.file)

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
            raise Missing(f"the database names a file outside {self.folder}; restore a backup")
        return self.folder / file


def plain_name(owner: str, version: int, name: str) -> str:
    return f"{owner}/{version}-{name}"
