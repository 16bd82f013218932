"""The ids of what has been deleted. A device frees only those, and never what a restore has merely forgotten."""

import time
from collections.abc import Collection

from sqlalchemy import Connection, bindparam, delete, insert, select

from fedge_coordinator.store.database import Database
from fedge_coordinator.store.tables import blobs, deleted, jobs, versions


def record(connection: Connection, ids: Collection[str]) -> None:
    connection.execute(delete(deleted).where(deleted.c.id == bindparam("key")), [{"key": key} for key in ids])
    connection.execute(insert(deleted), [{"id": key, "time": time.time()} for key in ids])


def all_ids(database: Database) -> set[str]:
    return {row.id for row in database.rows(select(deleted.c.id))}


def time_of(database: Database, key: str) -> float | None:
    return next((row.time for row in database.rows(select(deleted.c.time).where(deleted.c.id == key))), None)


def carry_over(later: Database, restored: Database) -> None:
    """What a restore does not bring back stays deleted, so that a device that was away still frees it."""
    back = {key for column in (jobs.c.id, versions.c.id, blobs.c.owner) for (key,) in restored.rows(select(column))}
    if gone := all_ids(later) - all_ids(restored) - back:
        with restored.transaction() as connection:
            record(connection, gone)
