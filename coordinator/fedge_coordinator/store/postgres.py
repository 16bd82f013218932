"""A shared database, and the lead among the coordinators that share it.

A process has one session, for everything. The leader's holds an advisory lock, which PostgreSQL frees only when that
session has ended and its last transaction is settled. So a deposed leader has nothing to write through, and the next
one starts from what is really there, whichever acknowledgements were lost. A session is never opened again.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
from psycopg.errors import LockNotAvailable
from psycopg.types.string import StrDumperUnknown
from sqlalchemy import Connection, Executable, StaticPool, create_engine, text
from sqlalchemy.exc import DBAPIError, OperationalError

from fedge.errors import FedgeError
from fedge_coordinator.store.copying import replace_rows
from fedge_coordinator.store.database import Database, NotLeading, Outage
from fedge_coordinator.store.postgres_link import LEASE_SECONDS, Link, cause_of, open_link
from fedge_coordinator.store.postgres_url import read_url
from fedge_coordinator.store.sqlite import Sqlite

_BEAT_SECONDS = 0.5
_BULK_SECONDS = 600.0
# Advisory locks. The first number spells "fedg".
_OURS = 0x66656467
_LEAD, _WRITE, _BACKUP = (f"{_OURS}, {number}" for number in (1, 2, 3))

# Nobody but the leader may hold up the leader, or wait for a frozen one, for as long as a lease.
_AS_GUEST = "SET lock_timeout = '3s'; SET idle_in_transaction_session_timeout = '3s'"
_AS_LEADER = "SET lock_timeout = 0; SET idle_in_transaction_session_timeout = 0"
_DURABLY = "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
# All times are the server's.
_IS_OVERDUE = f"now() - state_change > interval '{LEASE_SECONDS} seconds'"
# A session that is busy with a long statement is not silent.
_LEADER = f"""
    SELECT pid, wait_event_type, state_change IS NOT NULL AS is_visible,
        state = 'active' AND {_IS_OVERDUE} AS is_held_up,
        CASE WHEN :depose AND wait_event_type = 'Client' AND {_IS_OVERDUE} THEN pg_terminate_backend(pid) END
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND (classid, objid) = ({_LEAD}) AND datname = current_database()
"""
# Such a session keeps its locks though its client has gone. To end it would show a commit that no replica has.
_AWAITING_REPLICA = """
    SELECT current_setting('synchronous_standby_names') FROM pg_stat_activity
    WHERE wait_event = 'SyncRep' AND datname = current_database() AND now() - state_change > interval '2 seconds'
"""


class Postgres(Database):
    def __init__(self, url: str, password: str = "") -> None:
        self.name, servers = read_url(url, password)
        # Why the session ended, once it has.
        self.lost = ""
        self._in_use, self._sure_until, self._is_leading = threading.RLock(), 0.0, False
        self._link = open_link(self.name, servers)
        self._link.adapters.register_dumper(str, _WithoutNul)
        engine = create_engine(
            "postgresql+psycopg://",
            creator=lambda: self._link,
            poolclass=StaticPool,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            use_native_hstore=False,
        )
        with self._reporting():
            self._connection = engine.connect()
        self._run(f"{_AS_GUEST}; {_DURABLY}")
        if (encoding := self._link.info.parameter_status("server_encoding")) != "UTF8":
            raise FedgeError(f"{self.name} has the encoding {encoding}; make it with `createdb -T template0 -E UTF8`")

    def transaction(self) -> AbstractContextManager[Connection]:
        return self._block(f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_WRITE})")

    def rows(self, query: Executable) -> list[Any]:
        with self._session() as connection:
            return list(connection.execute(query))

    def copy_to(self, path: Path) -> None:
        """Until this session ends, the leader deletes nothing from the bucket, so the copy's files can be fetched."""
        self._run(f"SELECT pg_advisory_lock_shared({_BACKUP})")
        with (
            closing(Sqlite(path, is_new=True)) as copy,
            copy.transaction() as target,
            self.in_bulk(),
            self._block("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY") as source,
        ):
            replace_rows(source, target)

    def check_leading(self) -> None:
        if self.lost or _now() > self._sure_until:
            raise NotLeading(self.lost or "this coordinator may no longer be the leader")

    def close(self) -> None:
        with self._in_use:
            self.lost = self.lost or f"the session with {self.name} was closed"
            self._link.close()

    def upgrade(self) -> None:
        """Bring the tables up to date, but never under another leader's feet."""
        if self._is_current():
            return
        if not self._is_leading and self.rows(text(_LEADER).bindparams(depose=False)):
            raise FedgeError("the leading coordinator runs another version of fedge; run this on its machine")
        with self.in_bulk():
            self._migrate(self.name)

    def depose_if_silent(self) -> None:
        """End the session of a leader that is frozen or cut off. It may be this process's own, from before."""
        for leader in self.rows(text(_LEADER).bindparams(depose=True)):
            if not leader.is_visible:
                raise Outage(
                    f"cannot watch the leader's session in {self.name}: all coordinators must be the same user there, "
                    "and track_activities must be on"
                )

    def try_to_lead(self, is_alive: Callable[[], bool] = lambda: True) -> bool:
        """From then on, a thread keeps the lead for as long as `is_alive` says so. False if another leads."""
        if not self.rows(text(f"SELECT pg_try_advisory_lock({_LEAD})"))[0][0]:
            self._check_leader_is_answered()
            return False
        self._is_leading = True
        self._run(_AS_LEADER)
        threading.Thread(target=self._beat, args=(is_alive,), name="lease", daemon=True).start()
        return True

    def may_delete_files(self) -> bool:
        """An answer proves that this session still leads. It is no while a backup is being made."""
        return self._is_leading and self.rows(text(f"SELECT pg_try_advisory_xact_lock({_BACKUP})"))[0][0]

    @contextmanager
    def in_bulk(self) -> Iterator[None]:
        """For statements that may take long."""
        with self._in_use:
            self._run(_AS_LEADER)
            self._link.patience = _BULK_SECONDS
            try:
                yield
            finally:
                self._link.patience = LEASE_SECONDS
                if not (self._is_leading or self.lost):
                    self._run(_AS_GUEST)

    def _check_leader_is_answered(self) -> None:
        """Whoever holds the lock has resigned, or serves nobody, once a statement has taken longer than the lease."""
        for leader in self.rows(text(_LEADER).bindparams(depose=False)):
            if leader.is_held_up:
                waiting = f", waiting on {leader.wait_event_type}" if leader.wait_event_type else ""
                raise Outage(
                    self._awaited_replica()
                    or f"nobody leads until {self.name} has finished a statement of the last leader; "
                    f"see process {leader.pid}{waiting} in pg_stat_activity"
                )

    def _awaited_replica(self) -> str:
        """Words for it, if that is what holds up commits. It asks in a new session, since this one may be stuck."""
        with suppress(psycopg.Error), closing(Link.to(self._link.server)) as link:
            for (names,) in link.execute(_AWAITING_REPLICA):
                return (
                    f"{self.name} waits for its synchronous replica ({names}), and can commit nothing. "
                    "Bring the replica back, or take it out of synchronous_standby_names"
                )
        return ""

    def _beat(self, is_alive: Callable[[], bool]) -> None:
        while not self.lost:
            if is_alive():
                with suppress(Outage):
                    self._run("SELECT 1")
            time.sleep(_BEAT_SECONDS)

    def _run(self, statements: str) -> None:
        with self._session() as connection:
            connection.exec_driver_sql(statements)

    @contextmanager
    def _block(self, begin: str) -> Iterator[Connection]:
        with self._session() as connection:
            try:
                connection.exec_driver_sql(begin)
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                if not self._link.closed:
                    connection.exec_driver_sql("ROLLBACK")
                raise

    @contextmanager
    def _session(self) -> Iterator[Connection]:
        with self._in_use:
            if self.lost:
                raise NotLeading(self.lost)
            asked_at = _now()
            with self._reporting():
                yield self._connection
            if self._is_leading:
                self._sure_until = max(self._sure_until, asked_at + LEASE_SECONDS)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, psycopg.Error) as error:
            cause = cause_of(getattr(error, "orig", error))
            has_waited = self._link.went_silent or isinstance(getattr(error, "orig", error), LockNotAvailable)
            # A leader must first let its agents go. It learns the cause when it tries to lead again.
            awaited = self._awaited_replica() if has_waited and not self._is_leading else ""
            if self._link.closed:
                cause = f"no answer for {self._link.patience:.0f} s" if self._link.went_silent else cause
                self.lost = awaited or f"lost {self.name}: {cause}"
                raise NotLeading(self.lost) from None
            if isinstance(error, OperationalError):
                raise Outage(awaited or f"{self.name} is failing: {cause}") from None
            raise


class _WithoutNul(StrDumperUnknown):
    """PostgreSQL's text cannot hold NUL, and what a job prints or a caller types can."""

    def dump(self, obj: str) -> Any:
        return super().dump(obj.replace("\0", "\N{REPLACEMENT CHARACTER}"))


def _now() -> float:
    # This clock goes on while the machine is suspended.
    return time.clock_gettime(time.CLOCK_BOOTTIME)
