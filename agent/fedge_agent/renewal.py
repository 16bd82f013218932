"""Keeps the agent's identity up to date: its certificate, and the addresses of a cluster."""

import asyncio
import json
import logging
import random
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedge import text
from fedge.errors import FedgeError
from fedge.link.identity import Identity
from fedge.link.obstacles import OF_THE_NETWORK
from fedge.link.refusals import Refusal
from fedge_agent import metrics
from fedge_agent.clock import Clock
from fedge_agent.config import IDENTITY_FILE, Config

log = logging.getLogger(__name__)

# The longest wait between tries. Dialling nothing costs one packet; a refused handshake costs kilobytes.
UNREACHABLE_SECONDS, REFUSED_SECONDS, REVOKED_SECONDS = 5.0, 15.0, 300.0


class Renewal:
    def __init__(self, state_dir: Path, config_file: Path, config: Callable[[], Config], clock: Clock) -> None:
        self.identity = Identity.load(state_dir / IDENTITY_FILE)
        # Whether to renew before it is due, and why the last try failed.
        self.is_urgent, self.problem, self._problem_code = False, "", ""
        # While another copy of this identity counts. To renew would be to take its place.
        self.is_suspended = False
        # Set when the coordinator says that this agent has been deleted.
        self.deleted = asyncio.Event()
        # The addresses that a cluster's leader has given, and the one in use.
        self.told: tuple[list[str], str] = [], ""
        self._state_dir, self._config_file, self._config, self._clock = state_dir, config_file, config, clock
        metrics.EXPIRY.set_function(lambda: self.identity.subject.expires)

    async def keep_fresh(self, on_renewal: Callable[[], None]) -> None:
        failures = 0
        while True:
            await self._save_addresses()
            subject = self.identity.subject
            if not self.is_suspended and (self.is_urgent or self._clock.now() > subject.renew_at):
                failures = 0 if await self._renew() else failures + 1
                if not failures:
                    on_renewal()
            longest = min(REVOKED_SECONDS, (subject.expires - subject.issued) / 10)
            pause = random.uniform(0.5, 1) * min(longest, 2 ** min(failures, 10))
            await asyncio.sleep(min(pause, UNREACHABLE_SECONDS) if self._problem_code in OF_THE_NETWORK else pause)

    def catch_up(self) -> None:
        """The file may have a newer certificate, from a renewal that another process made or did not live to report."""
        with suppress(FedgeError, OSError):
            saved, held = Identity.load(self._state_dir / IDENTITY_FILE), self.identity.subject
            if saved.subject.id == held.id and saved.subject.generation > held.generation:
                self.identity = saved

    async def _save_addresses(self) -> None:
        if not self._config().coordinator and (told := self.identity.following(*self.told)) is not self.identity:
            log.info("the coordinators are at %s", ", ".join(told.addresses))
            self.identity = told
            with suppress(FedgeError, OSError):
                await asyncio.to_thread(_save_addresses, self._state_dir / IDENTITY_FILE, told.addresses)

    async def _renew(self) -> bool:
        # In a process of its own, which spares the daemon 9 MiB of libraries that it would use every few days.
        command = [sys.executable, "-Pm", "fedge_agent", "renew", "--json", "--state-dir", self._state_dir]
        run = partial(subprocess.run, capture_output=True, text=True)
        done = await asyncio.to_thread(run, [*command, "--config", self._config_file])
        if done.returncode:
            problem, self._problem_code = _failure_of(done)
            if problem != self.problem:
                log.warning("cannot renew the certificate: %s", problem)
            self.problem = problem
            if self._problem_code == Refusal.DELETED:
                self.deleted.set()
            return False
        self.identity = Identity.load(self._state_dir / IDENTITY_FILE)
        log.info("renewed the certificate, until %s", text.timestamp(self.identity.subject.expires))
        self.is_urgent, self.problem, self._problem_code = False, "", ""
        return True


def _save_addresses(path: Path, addresses: list[str]) -> None:
    with Identity.locked(path) as saved:
        replace(saved, addresses=addresses).save(path)


def _failure_of(done: "subprocess.CompletedProcess[str]") -> tuple[str, str]:
    """Its message and its code. A command that crashed has printed no JSON."""
    try:
        failure = json.loads(done.stdout)
        return text.printable(failure["error"]), failure["code"]
    except (ValueError, KeyError):
        return done.stderr.strip(), ""
