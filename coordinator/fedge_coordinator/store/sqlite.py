"""The embedded database: one file in the state folder."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Executable, create_engine, event

from fedge_coordinator.store.database import Database

FILE_NAME = "fedge.db"


class Sqlite(Database):
    def __init__(self, path: Path) -> None:
        path.touch(0o600)
        self._engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})
        # SQLite would make a second writer sleep and poll.
        self._one_writer = threading.Lock()
        event.listen(self._engine, "connect", _make_durable)
        self._migrate(path)

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._one_writer, self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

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


def _make_durable(connection: Any, _: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
