"""Any store as an embedded one, which is what a backup holds."""

from contextlib import closing
from pathlib import Path

from fedge_coordinator.store import sqlite
from fedge_coordinator.store.blobs import BlobStore, Damaged, Key
from fedge_coordinator.store.database import Missing


def snapshot(live: BlobStore, folder: Path) -> list[Damaged]:
    """Put every table and every blob in `folder`. Returns what went wrong with the files that it lacks."""
    folder.mkdir(exist_ok=True)
    lacking = []
    with live.holds.hold():
        live.database.copy_to(folder / sqlite.FILE_NAME)
        with closing(sqlite.Sqlite(folder / sqlite.FILE_NAME)) as database:
            copy = BlobStore(database, folder)
            for row in copy.files():
                try:
                    live.copy_out(row, copy.path(row.file))
                except Missing as error:
                    lacking.append(Damaged(Key.of(row), str(error)))
    return lacking
