"""The connection, its durability settings, and migrations."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Executable, create_engine, event, insert
from sqlalchemy.exc import DBAPIError

from fedge.errors import FedgeError
from fedge_coordinator.store import tables

FILE_NAME = "fedge.db"


class Database:
    """Its calls block, and may come from any thread."""

    def __init__(self, path: Path) -> None:
        path.touch(0o600)
        self._engine = create_engine(URL.create("sqlite", database=str(path)), connect_args={"timeout": 30})
        # SQLite would make a second writer sleep and poll.
        self._one_writer = threading.Lock()
        event.listen(self._engine, "connect", _make_durable)
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        try:
            with self.transaction() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError:
            raise FedgeError(f"{path} was written by a newer fedge; upgrade this one") from None
        except DBAPIError as error:
            raise FedgeError(f"cannot open {path}: {error.orig}") from None

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self._one_writer, self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def rows(self, query: Executable) -> list[Any]:
        with self._engine.connect() as connection:
            return list(connection.execute(query))

    def copy_to(self, path: Path) -> None:
        """A consistent snapshot, even while rounds commit."""
        with self._engine.connect() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(path),))

    def close(self) -> None:
        self._engine.dispose()


def write_audit(connection: Connection, who: str, action: str, target: str, detail: str = "") -> None:
    """In the transaction of the action itself, so that neither exists without the other."""
    entry = {"time": time.time(), "who": who, "action": action, "target": target, "detail": detail}
    connection.execute(insert(tables.audit), entry)


def storage_trouble(error: BaseException) -> str | None:
    """Words for an error of the disk or the database, which waiting may cure; None for any other error."""
    if isinstance(error, DBAPIError):
        cause = str(error.orig)
    elif isinstance(error, OSError):
        cause = error.strerror or str(error)
    else:
        return None
    is_full = "full" in cause or "space" in cause or "quota" in cause
    return "the coordinator's disk is full" if is_full else f"the coordinator's storage is failing ({cause})"


def _make_durable(connection: Any, _: object) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
