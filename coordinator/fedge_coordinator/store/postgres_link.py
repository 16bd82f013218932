"""Opens a session with PostgreSQL that is this process's alone, or says why there is none."""

import logging
import os
import socket
import ssl
import struct
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, Self

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.errors import ConnectionTimeout

from fedge.errors import FedgeError
from fedge_coordinator.store.database import Outage
from fedge_coordinator.store.postgres_url import VERIFYING, Server

# A leader that has not spoken to the database for this long is deposed. One that gets no answer for as long resigns.
LEASE_SECONDS = 5.0
_PROBE_SECONDS, _POOLER_PROBES = 2.0, 4
# The first message of PostgreSQL's protocol, and the answer of a server that has no TLS.
_TLS_REQUEST, _NO_TLS = struct.pack("!II", 8, 80877103), b"N"
_TLS_ADVICE = (
    "fedge verifies the server's certificate. In the database's URL, give its authority's certificate with "
    "sslrootcert=/PATH/TO/ROOT.pem and use a host name that it holds, or choose another sslmode: require encrypts "
    "without verifying, and disable does neither. After `init`, the URL is in cluster.toml"
)

# It warns of errors that it also raises.
logging.getLogger("psycopg").setLevel(logging.ERROR)


class Link(psycopg.Connection[Any]):
    """Gives up on a server that says nothing. TCP cannot tell, where a frozen server's kernel or a proxy answers."""

    patience, went_silent = LEASE_SECONDS, False
    server: Server

    @classmethod
    def to(cls, server: Server) -> Self:
        link = cls.connect(make_conninfo(**server), autocommit=True)
        link.server = server
        return link

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        return super().wait(self._watching(gen), *arguments, **options)

    def _watching(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg resumes `steps` with the socket's readiness, or with 0 after a tenth of a second of none."""
        heard_at = time.monotonic()
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self.patience:
                    self.went_silent = True
                    with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as same:
                        same.shutdown(socket.SHUT_RDWR)
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


def open_link(name: str, servers: Sequence[Server]) -> Link:
    """To the first of them that can be written to."""
    failures = []
    for server in servers:
        try:
            return _open_unshared(name, server)
        except psycopg.Error as error:
            failures.append((server, error))
    causes = "; ".join(
        f"{server.get('host', 'localhost')}: {cause_of(error)}" if len(servers) > 1 else cause_of(error)
        for server, error in failures
    )
    needs_advice = any(_is_unverifiable(server) for server, error in failures if type(error) is not ConnectionTimeout)
    raise Outage(f"cannot connect to {name}: {causes}" + (f". {_TLS_ADVICE}" if needs_advice else ""))


def cause_of(error: BaseException) -> str:
    return " ".join(str(error).partition("\n")[0].rpartition("failed: ")[2].split()).removeprefix("FATAL: ")


def _open_unshared(name: str, server: Server) -> Link:
    with ExitStack() as stack:
        link = stack.enter_context(closing(Link.to(server)))
        if _is_shared(link):
            raise FedgeError(
                f"{name} is behind a pooler in transaction or statement mode, where two coordinators could both "
                "lead. Connect to PostgreSQL directly, or set pool_mode = session for this database"
            )
        stack.pop_all()
        return link


def _is_shared(link: Link) -> bool:
    """Whether a pooler lends the session out between transactions. The probe leaves nothing behind in it."""
    own = _process_of(link)
    # A pooler greets its clients with numbers of its own.
    if own == link.info.backend_pid:
        return False
    # A pool in session mode may have no second session to give.
    with suppress(psycopg.Error), closing(Link.to(link.server)) as other:
        other.patience = _PROBE_SECONDS
        # Most pools hand out the session that was returned last, which is this one.
        if any(_process_of(link) != own or _process_of(other) == own for _ in range(_POOLER_PROBES)):
            return True
    # The others take their sessions in turn.
    return any(_process_of(link) != own for _ in range(_POOLER_PROBES))


def _process_of(link: Link) -> int:
    return int(link.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])


def _is_unverifiable(server: Server) -> bool:
    """Whether it answers, but with no certificate that will do. libpq's errors carry no code, so this looks itself."""
    if server["sslmode"] not in VERIFYING or "host" not in server:
        return False
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = server["sslmode"] == "verify-full"
    with suppress(OSError):
        context.load_verify_locations(server["sslrootcert"])
    try:
        address = server.get("hostaddr", server["host"]), int(server.get("port", 5432))
        with socket.create_connection(address, _PROBE_SECONDS) as connection:
            connection.sendall(_TLS_REQUEST)
            if connection.recv(1) == _NO_TLS:
                return True
            context.wrap_socket(connection, server_hostname=server["host"]).close()
    except (OSError, ValueError, OverflowError) as error:
        return isinstance(error, ssl.SSLCertVerificationError)
    return False
