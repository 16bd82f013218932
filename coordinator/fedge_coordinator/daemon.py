"""`fedge-coordinator run`: its life as a leader, and the chores that come round twice a second."""

import asyncio
import logging
import shutil
import signal
import time
from pathlib import Path
from wsgiref.simple_server import WSGIServer

from fedge.daemon.service import report_to_systemd
from fedge.daemon.threads import in_thread
from fedge.text import count
from fedge_coordinator import metrics
from fedge_coordinator.cluster import credentials
from fedge_coordinator.cluster.leadership import Leadership
from fedge_coordinator.cluster.pulse import send_pulses
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.gauges import set_gauges
from fedge_coordinator.installation import open_store
from fedge_coordinator.role import Role
from fedge_coordinator.services.ports import Ports
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import storage_trouble
from fedge_coordinator.trust.refusals import TurnedAway
from fedge_coordinator.trust.server_certificate import ServerCertificate

log = logging.getLogger(__name__)

_CHORE_SECONDS = 0.5
_GAUGE_SECONDS = 2.0


async def run_coordinator(state_dir: Path, metrics_server: WSGIServer | None) -> None:
    role, loop, is_cluster = Role(), asyncio.get_running_loop(), bool(credentials.load(state_dir))
    if metrics_server:
        role.answer_on(metrics_server)
    metrics.DISK_FREE.set_function(lambda: shutil.disk_usage(state_dir).free)
    # A standby has nothing to reload, and must not die of the signal.
    loop.add_signal_handler(signal.SIGHUP, lambda: None)

    async def report() -> None:
        await role.is_known.wait()
        await report_to_systemd(role.status)

    async def lead(blobs: BlobStore) -> None:
        coordinator = await in_thread(Coordinator, state_dir, blobs, is_cluster)
        daemon = Daemon(coordinator)
        pulses = asyncio.create_task(send_pulses(coordinator)) if is_cluster else None
        try:
            await coordinator.start()
            await daemon.ports.listen()
            loop.add_signal_handler(signal.SIGHUP, daemon.reload)
            role.lead(blobs.database, daemon.status)
            await daemon.do_chores()
        finally:
            loop.add_signal_handler(signal.SIGHUP, lambda: None)
            if pulses:
                pulses.cancel()
            await daemon.close()

    reporting = asyncio.create_task(report())
    try:
        if is_cluster:
            await Leadership(state_dir, role, lead).take()
        else:
            with open_store(state_dir) as embedded:
                await lead(embedded)
    finally:
        reporting.cancel()
        log.info("stopped")


class Daemon:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._registrar = coordinator, coordinator.registrar
        self._certificate = ServerCertificate(self._registrar)
        self.ports = Ports(coordinator, self._certificate)
        self._roots, self._registrar.on_reload = self._registrar.authority.roots, self._follow_settings
        self._gauges_due = 0.0

    def status(self) -> str:
        agents, jobs = len(self._coordinator.fleet.sessions), len(self._coordinator.scheduler.runners)
        return f"{count(agents, 'agent')} online, {count(jobs, 'job')} running"

    def reload(self) -> None:
        self._registrar.follow_files(even_if_unchanged=True)

    async def do_chores(self) -> None:
        fleet = self._coordinator.fleet
        while True:
            self._registrar.follow_files()
            self._certificate.refresh()
            await self.ports.listen()
            fleet.settle()
            try:
                await fleet.save_presence()
                await self._coordinator.job_log.save()
                if time.monotonic() > self._gauges_due:
                    self._close_outdated_sessions()
                    self._gauges_due = time.monotonic() + _GAUGE_SECONDS
                    await set_gauges(self._coordinator, self._certificate)
                await self._coordinator.rollouts.tend()
            except Exception as error:
                # Jobs report a full disk themselves, and these writes are tried again.
                if not storage_trouble(error):
                    raise
            await asyncio.sleep(_CHORE_SECONDS)

    async def close(self) -> None:
        # Only the leader speaks for them.
        metrics.CLASHES.set(0)
        # Presence is saved before the streams end, so that the next start waits for those who are online now.
        await asyncio.gather(self._coordinator.fleet.save_presence(), return_exceptions=True)
        # Streams end before the jobs do, so that agents hear of no withdrawal and carry on with their work.
        await self.ports.close()
        await self._coordinator.scheduler.close()
        await asyncio.gather(self._coordinator.job_log.save(), return_exceptions=True)

    def _follow_settings(self) -> None:
        self._certificate.refresh()
        before, self._roots = self._roots, self._registrar.authority.roots
        if before != self._roots:
            # Each agent learns of them from its next Welcome.
            for session in list(self._coordinator.fleet.sessions.values()):
                self._coordinator.fleet.close(session, "the certificate authority's roots have changed")

    def _close_outdated_sessions(self) -> None:
        fleet = self._coordinator.fleet
        for session in list(fleet.sessions.values()):
            try:
                self._registrar.check(session.subject)
            except TurnedAway as refusal:
                fleet.close(session, f"its certificate no longer counts ({refusal.code})")
