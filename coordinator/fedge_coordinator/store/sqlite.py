"""The embedded database: one file in the state folder."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Executable, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError, OperationalError

from fedge.errors import FedgeError
from fedge.files import sync
from fedge_coordinator.store import tables
from fedge_coordinator.store.database import AUDITED, Database

FILE_NAME = "fedge.db"
_BUSY_SECONDS = 30


class NoDatabase(FedgeError):
    """The file is gone, or does not hold what it held."""


class Sqlite(Database):
    def __init__(self, path: Path, *, is_new: bool = False) -> None:
        if is_new:
            path.touch(0o600)
            sync(path.parent)
        # Asked before SQLite is, which deletes the journal that lies beside an empty file.
        elif not (path.exists() and path.stat().st_size):
            raise NoDatabase(f"{path} is {'empty' if path.exists() else 'missing'}")
        self._engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": _BUSY_SECONDS})
        # SQLite would make a second writer sleep and poll.
        self._one_writer = threading.Lock()
        self.after_audit: Callable[[], None] = lambda: None
        event.listen(self._engine, "connect", _make_durable)
        try:
            if not is_new:
                self._check_is_ours(path)
            self._migrate(path)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._one_writer:
            with self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                yield connection
                is_audited = connection.info.pop(AUDITED, False)
            if is_audited:
                self.after_audit()

    def rows(self, query: Executable) -> list[Any]:
        with self._engine.connect() as connection:
            return list(connection.execute(query))

    def copy_to(self, path: Path) -> None:
        with self._engine.connect() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(path),))

    def check_leading(self) -> None:
        """The lock on the state folder sees to that."""

    def close(self) -> None:
        self._engine.dispose()

    def flaws(self) -> list[str]:
        return [" ".join(flaw.split()) for (flaw,) in self.rows(text("PRAGMA integrity_check(3)")) if flaw != "ok"]

    def reclaim(self) -> None:
        """Only once a quarter is free, since the whole file is written anew. With no room for that, it stays."""
        with self._one_writer, self._engine.connect() as connection, suppress(OperationalError):
            free = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
            if 4 * free < connection.exec_driver_sql("PRAGMA page_count").scalar_one():
                return
            connection.exec_driver_sql("VACUUM")
            # The journal now holds the whole file. A backup may be reading it, and rounds must not wait for that.
            connection.exec_driver_sql("PRAGMA busy_timeout=500")
            try:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout={_BUSY_SECONDS * 1000}")

    def _check_is_ours(self, path: Path) -> None:
        try:
            names = inspect(self._engine).get_table_names()
        except OperationalError as error:
            raise FedgeError(f"cannot open {path}: {error.orig}") from None
        except (DBAPIError, UnicodeError) as error:
            raise NoDatabase(f"{path} is damaged ({getattr(error, 'orig', 'its schema is not text')})") from None
        if not {"alembic_version", tables.members.name, tables.blobs.name} <= set(names):
            raise NoDatabase(f"{path} does not hold a coordinator's tables")


def _make_durable(connection: Any, _: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
    # Some builds overwrite all that is deleted, and a full disk has no room for the journal of that.
    connection.execute("PRAGMA secure_delete=FAST")
