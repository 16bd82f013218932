"""What every kind of database offers. Tables are plain SQLAlchemy Core, and must suit SQLite and PostgreSQL alike."""

import sqlite3
import sys
import time
import traceback
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import Connection, Executable, insert
from sqlalchemy.exc import DBAPIError

from fedge.errors import FedgeError, is_disk_full
from fedge_coordinator.store import tables

# In a connection's `info`, once its transaction has an audit entry.
AUDITED = "audited"
_OWN_PACKAGES = ("fedge", "fedge_coordinator", "uvloop")


class Outage(OSError):
    """The database or the bucket fails just now. The message is written for the user, and holds no password."""


class NotLeading(Outage):
    """Another coordinator may have taken over."""


class Missing(Outage):
    """A blob's file is gone, or damaged."""


class Database(ABC):
    """Its calls block, and may come from any thread but the event loop's."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Connection]:
        """There is one writer at a time, so what it reads stays true until it commits."""

    @abstractmethod
    def rows(self, query: Executable) -> list[Any]: ...

    @abstractmethod
    def copy_to(self, path: Path) -> None:
        """A consistent snapshot of every table as an SQLite file, even while rounds commit."""

    @abstractmethod
    def check_leading(self) -> None:
        """Raise NotLeading unless this process is sure to be the one in charge. It does not block."""

    @abstractmethod
    def close(self) -> None: ...

    def in_bulk(self) -> AbstractContextManager[None]:
        """For statements that may take long."""
        return nullcontext()

    def flaws(self) -> list[str]:
        """What is wrong with its own files, where it is fedge's to look."""
        return []

    def reclaim(self) -> None:  # noqa: B027 - a server does that by itself.
        """Give the room of deleted rows back to the disk."""

    def _is_current(self) -> bool:
        with self.transaction() as connection:
            version = MigrationContext.configure(connection).get_current_revision()
        return version == ScriptDirectory.from_config(_migrations()).get_current_head()

    def _migrate(self, name: object) -> None:
        config = _migrations()
        try:
            with self.transaction() as connection:
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        except CommandError:
            raise FedgeError(f"{name} was written by a newer fedge; upgrade this one") from None
        except DBAPIError as error:
            raise FedgeError(f"cannot open {name}: {str(error.orig).splitlines()[0]}") from None


def write_audit(connection: Connection, who: str, action: str, target: str, detail: str = "") -> None:
    """In the transaction of the action itself, so that neither exists without the other."""
    entry = {"time": time.time(), "who": who, "action": action, "target": target, "detail": detail}
    connection.execute(insert(tables.audit), entry)
    connection.info[AUDITED] = True


def storage_trouble(error: BaseException) -> str | None:
    """Words for an error of the disk or the database, which waiting may cure; None for any other error."""
    if isinstance(error, Outage):
        return str(error)
    if isinstance(error, DBAPIError):
        cause = str(error.orig)
        is_full = has_no_room(error)
    elif isinstance(error, OSError) and not is_from_a_plug_in(error):
        cause = error.strerror or str(error)
        is_full = is_disk_full(error)
    else:
        return None
    return "the coordinator's disk is full" if is_full else f"the coordinator's storage is failing ({cause})"


def has_no_room(error: DBAPIError) -> bool:
    return getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL


def is_from_a_plug_in(error: OSError) -> bool:
    """Whether another package raised it, or asked for the file that it is about. A full disk is everyone's."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = [module.partition(".")[0] for module in modules]
    callers = [package for package in packages if package not in sys.stdlib_module_names]
    suspects = callers if error.filename else callers[-1:]
    return not is_disk_full(error) and any(package not in _OWN_PACKAGES for package in suspects)


def _migrations() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    return config
