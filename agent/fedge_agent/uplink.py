"""Keeps the agent connected, and says why when it cannot."""

import asyncio
import logging
import math
import random
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from grpc import StatusCode

from fedge import __version__
from fedge.blob import Blob
from fedge.link.channel import client_options, credentials
from fedge.link.diagnose import diagnose_all
from fedge.link.finding import find_coordinator
from fedge.link.identity import Identity
from fedge.link.obstacles import OF_THE_NETWORK, Unreachable
from fedge.link.refusals import Refusal
from fedge.v1 import PROTOCOL
from fedge.v1 import fleet_pb2 as pb
from fedge_agent import metrics
from fedge_agent.clock import Clock
from fedge_agent.config import Config
from fedge_agent.connection import Connection, LinkLost
from fedge_agent.renewal import REFUSED_SECONDS, REVOKED_SECONDS, UNREACHABLE_SECONDS, Renewal

log = logging.getLogger(__name__)

_STEADY_SECONDS, _FIND_SECONDS = 5.0, 15.0


class Uplink:
    def __init__(
        self,
        state_dir: Path,
        config_file: Path,
        config: Callable[[], Config],
        standing: Callable[[], pb.Standing],
        on_message: Callable[[Connection, pb.CoordinatorMessage], None],
    ) -> None:
        self.connection: Connection | None = None
        self.problem, self.clock = "connecting", Clock()
        # Whether the last connection failed with no cause that the coordinator or a diagnosis could name.
        self._is_unexplained = False
        self._renewal = Renewal(state_dir, config_file, config, self.clock)
        self._config, self._standing, self._on_message = config, standing, on_message
        self._announced, self._boot = pb.Standing(), secrets.token_hex(8)
        self._redial = asyncio.Event()
        # During a rotation, the roots as the coordinator gave them before this agent had renewed.
        self._told_roots = ""
        # Of a cluster: how long its leader has promised to be silent at most.
        self._promised, self._heard_at = math.inf, 0.0
        self._successor: str | None = None
        metrics.CONNECTED.set_function(lambda: self.connection is not None)

    @property
    def identity(self) -> Identity:
        return self._renewal.identity

    def identity_among_peers(self) -> Identity:
        """Peers that have renewed sooner sign under a root that this agent's file does not have yet."""
        return replace(self.identity, roots=self._told_roots) if self._told_roots else self.identity

    async def until_deleted(self) -> None:
        await self._renewal.deleted.wait()

    def send(self, message: pb.AgentMessage) -> None:
        """For what is of no use later. It is dropped while the link is down or far behind."""
        if self.connection and self.connection.backlog < 100:
            self.connection.send(message)

    def announce(self) -> None:
        if self.connection and (standing := self._standing()) != self._announced:
            self._announced = standing
            self.connection.send(pb.AgentMessage(standing=standing))

    def redial(self) -> None:
        self._redial.set()

    async def stay_connected(self) -> None:
        failures = 0
        try:
            while True:
                self._redial.clear()
                self._renewal.catch_up()
                addresses, successor, self._successor = self._addresses(), self._successor, None
                address = successor or (await self._find(addresses) if len(addresses) > 1 else addresses[0])
                started = time.monotonic()
                if not (lost := await self._serve(address) if address else LinkLost()):
                    continue
                await self._hang_up()
                failed_at = time.monotonic()
                failures = 0 if not self.problem and failed_at - started > _STEADY_SECONDS else failures + 1
                longest = await self._explain(address or addresses[0], lost, failures)
                await _first_of(self._redial, timeout=back_off(failures, longest) - (time.monotonic() - failed_at))
        finally:
            await self._hang_up()

    async def keep_certificate_fresh(self) -> None:
        await self._renewal.keep_fresh(self._use_new_certificate)

    def _use_new_certificate(self) -> None:
        if not self.connection:
            self.clock.set(self.identity.subject.issued)
        self.redial()

    async def _serve(self, address: str) -> LinkLost | None:
        """None means to dial again at once. The connection is then kept until the new one has replaced it, so
        that a renewal never makes the agent miss a round."""
        connection = Connection(address, self.identity, self._config().proxy)
        try:
            self._announced = self._standing()
            hello = pb.Hello(protocol=PROTOCOL, version=__version__, standing=self._announced, boot=self._boot)
            welcome = await connection.greet(hello)
        except BaseException as error:
            await connection.close()
            if isinstance(error, LinkLost):
                return error
            raise
        await self._hang_up()
        self.connection = connection
        self._take_welcome(welcome, connection)
        self._on_message(connection, pb.CoordinatorMessage(welcome=welcome))
        self._promised = math.inf
        connection.listen(partial(self._take, connection))
        watching = asyncio.create_task(self._watch_for_successor(address))
        try:
            await _first_of(self._redial, connection.lost)
        finally:
            watching.cancel()
        return connection.lost.result() if connection.lost.done() else None

    def _take(self, connection: Connection, message: pb.CoordinatorMessage) -> None:
        self._heard_at = time.monotonic()
        if message.WhichOneof("kind") != "pulse":
            return self._on_message(connection, message)
        self._promised = message.pulse.next_within_seconds or math.inf
        if message.pulse.addresses:
            self._renewal.told = list(message.pulse.addresses), connection.address
        return None

    async def _watch_for_successor(self, address: str) -> None:
        """A silent leader is left only for one that answers, so a slow link or a pause costs nothing."""

        def is_silent() -> bool:
            return time.monotonic() - self._heard_at > self._promised

        while not self._successor:
            await asyncio.sleep(0.5 if self._promised < math.inf else 2)
            if is_silent():
                found = await self._find(sorted(self._addresses(), key=address.__eq__), is_silent)
                self._successor = found if is_silent() else None
        log.warning("the coordinator at %s went silent; moving to %s", address, self._successor)
        self.redial()

    async def _find(self, addresses: list[str], is_wanted: Callable[[], bool] = lambda: True) -> str | None:
        given_up, options = threading.Event(), partial(client_options, proxy=self._config().proxy)

        def find() -> str | None:
            found = find_coordinator(
                addresses,
                credentials(self.identity),
                options,
                seconds=_FIND_SECONDS,
                is_wanted=lambda: is_wanted() and not given_up.is_set(),
            )
            if not found:
                return None
            found.channel.close()
            return found.address

        try:
            return await asyncio.to_thread(find)
        finally:
            given_up.set()

    def _addresses(self) -> list[str]:
        return self._config().coordinator or self.identity.addresses

    async def _hang_up(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            await connection.close()

    def _take_welcome(self, welcome: pb.Welcome, connection: Connection) -> None:
        if self.problem:
            log.info("connected to %s as %s", connection.address, self.identity.subject.name)
        metrics.CONNECTIONS.inc()
        self.problem, self._is_unexplained = "", False
        self.clock.set(welcome.time)
        self._told_roots, self._renewal.is_suspended = welcome.roots, False
        if connection.identity.certificate == self.identity.certificate:
            self._renewal.is_urgent = welcome.roots_digest != Blob.of(self.identity.roots.encode()).digest

    async def _explain(self, address: str, lost: LinkLost, failures: int) -> float:
        """Note why the connection failed, and return the longest wait that suits that."""
        problem, longest = f"lost the connection to {address}", UNREACHABLE_SECONDS
        was_unexplained, self._is_unexplained = self._is_unexplained, False
        self._renewal.is_suspended = lost.refusal == Refusal.SUPERSEDED
        if lost.refusal == Refusal.DELETED:
            self._renewal.deleted.set()
        if lost.code not in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED):
            problem = f"the coordinator closed the connection: {lost}"
            longest = REVOKED_SECONDS if lost.code == StatusCode.PERMISSION_DENIED else longest
        elif failures and (found := await self._diagnose()):
            problem, longest = str(found), longest if found.code in OF_THE_NETWORK else REFUSED_SECONDS
        else:
            self._is_unexplained = True
            if was_unexplained and failures > 2:
                # Nothing is wrong with the coordinator's side of TLS. A renewal mends ours, or tells why not.
                self._renewal.is_urgent = True
                problem = f"the coordinator refuses this certificate: {self._renewal.problem or 'renewing it'}"
        if problem != self.problem:
            log.warning(problem)
        self.problem = problem
        return longest

    async def _diagnose(self) -> Unreachable | None:
        return await asyncio.to_thread(diagnose_all, self._addresses(), self.identity.roots, self._config().proxy)


def back_off(failures: int, longest: float = UNREACHABLE_SECONDS) -> float:
    """With jitter, so that a fleet that lost its coordinator together does not return together."""
    return random.uniform(0.2, 1) * min(longest, 0.5 * 2.0 ** min(failures, 10))


async def _first_of(event: asyncio.Event, *others: asyncio.Future[LinkLost], timeout: float | None = None) -> None:
    waiting: asyncio.Future[Any] = asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait({waiting, *others}, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
