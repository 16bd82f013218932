"""`fedge-coordinator run`: the two ports, and the chores that come round every second."""

import asyncio
import logging
import shutil
import signal
import time
from collections import Counter
from pathlib import Path
from wsgiref.simple_server import WSGIServer

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedge.daemon.service import report_to_systemd
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.link.address import join_address
from fedge.link.channel import SERVER_OPTIONS
from fedge.link.keys import load_certificate
from fedge.text import count
from fedge.v1.admin_pb2_grpc import add_AdminServiceServicer_to_server
from fedge.v1.enrolment_pb2_grpc import add_EnrolmentServiceServicer_to_server
from fedge.v1.fleet_pb2_grpc import add_FleetServiceServicer_to_server
from fedge.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
from fedge_coordinator import config, metrics
from fedge_coordinator.cluster import credentials
from fedge_coordinator.cluster.pulse import send_pulses
from fedge_coordinator.cluster.turns import Turns
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.installation import open_store
from fedge_coordinator.role import Role
from fedge_coordinator.services.admin import AdminService
from fedge_coordinator.services.enrolment import EnrolmentService
from fedge_coordinator.services.fleet import FleetService
from fedge_coordinator.services.health import HealthService
from fedge_coordinator.services.rollout import RolloutService
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import storage_trouble
from fedge_coordinator.store.members import AGENT
from fedge_coordinator.trust import authority
from fedge_coordinator.trust.server_certificate import ServerCertificate

log = logging.getLogger(__name__)

_CHORE_SECONDS = 0.5
_GAUGE_SECONDS = 2.0
# Anyone may connect to the enrolment port, so it holds little for each caller, and not for long.
_ENROLMENT_OPTIONS = {
    "grpc.max_receive_message_length": 16384,
    "grpc.max_connection_age_ms": 60_000,
    "grpc.max_connection_age_grace_ms": 10_000,
    "grpc.max_allowed_incoming_connections": 1000,
}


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
            await daemon.listen()
            loop.add_signal_handler(signal.SIGHUP, daemon.forget_file_versions)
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
            await Turns(state_dir, role, lead).take()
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
        self._services = EnrolmentService(coordinator), FleetService(coordinator), AdminService(coordinator)
        self._servers: list[grpc.aio.Server] = []
        self._listening_on: tuple[list[str], int] | None = None
        self._file_versions: list[tuple[int, int]] = []
        self._gauges_due = 0.0

    def status(self) -> str:
        agents, jobs = len(self._coordinator.fleet.sessions), len(self._coordinator.scheduler.runners)
        return f"{count(agents, 'agent')} online, {count(jobs, 'job')} running"

    async def listen(self) -> None:
        settings = self._registrar.config
        if self._listening_on == (settings.interfaces, settings.port):
            return
        await self._stop_servers()
        enrolment, fleet, admin = self._services
        main = grpc.aio.server(options=SERVER_OPTIONS)
        # gRPC shows a client's certificate only on a port that requires one, so enrolment needs a second port.
        open_to_all = grpc.aio.server(options=list((dict(SERVER_OPTIONS) | _ENROLMENT_OPTIONS).items()))
        add_FleetServiceServicer_to_server(fleet, main)
        add_RolloutServiceServicer_to_server(RolloutService(self._coordinator), main)
        add_AdminServiceServicer_to_server(admin, main)
        serving = HealthService(self._coordinator)
        await serving.set("", health_pb2.HealthCheckResponse.SERVING)
        for server, port in ((main, settings.port), (open_to_all, settings.port + 1)):
            add_EnrolmentServiceServicer_to_server(enrolment, server)
            health_pb2_grpc.add_HealthServicer_to_server(serving, server)
            for address in (join_address(interface, port) for interface in settings.interfaces):
                try:
                    server.add_secure_port(address, self._certificate.credentials(server is main))
                except RuntimeError:
                    raise FedgeError(f"cannot listen on {address}: is another program using that port?") from None
        # The main port opens last, so whoever finds it open finds both.
        for server in (open_to_all, main):
            await server.start()
            self._servers.append(server)
        self._listening_on = settings.interfaces, settings.port
        log.info("listening on port %d, and on %d for enrolment", settings.port, settings.port + 1)

    def forget_file_versions(self) -> None:
        self._file_versions = []

    async def do_chores(self) -> None:
        fleet = self._coordinator.fleet
        while True:
            self._reload_if_changed()
            self._certificate.refresh()
            await self.listen()
            fleet.settle()
            try:
                await fleet.save_presence()
                await self._coordinator.job_log.save()
                if time.monotonic() > self._gauges_due:
                    self._close_expired_sessions()
                    await self._set_gauges()
                await self._coordinator.rollouts.tend()
            except Exception as error:
                # Jobs report a full disk themselves, and these writes are tried again.
                if not storage_trouble(error):
                    raise
            await asyncio.sleep(_CHORE_SECONDS)

    async def close(self) -> None:
        # Presence is saved before the streams end, so that the next start waits for those who are online now.
        await asyncio.gather(self._coordinator.fleet.save_presence(), return_exceptions=True)
        # Streams end before the jobs do, so that agents hear of no withdrawal and carry on with their work.
        await self._stop_servers()
        await self._coordinator.scheduler.close()
        await asyncio.gather(self._coordinator.job_log.save(), return_exceptions=True)

    async def _stop_servers(self) -> None:
        while self._servers:
            await self._servers.pop().stop(grace=None)

    def _reload_if_changed(self) -> None:
        """`add-host` and `rotate-ca` only write files; this is how they reach a running coordinator."""
        try:
            files = [(self._coordinator.state_dir / name).stat() for name in (config.FILE_NAME, authority.FILE_NAME)]
            before, self._file_versions = self._file_versions, [(file.st_ino, file.st_ctime_ns) for file in files]
            if before != self._file_versions:
                root = self._registrar.authority.root
                self._registrar.reload()
                if root != self._registrar.authority.root:
                    # Each agent learns of the new root from its next Welcome.
                    for session in list(self._coordinator.fleet.sessions.values()):
                        self._coordinator.fleet.close(session, "the certificate authority has a new root")
        except (FedgeError, OSError) as error:
            log.error("keeping the settings as they were: %s", error)

    def _close_expired_sessions(self) -> None:
        fleet, now = self._coordinator.fleet, time.time()
        for session in [session for session in fleet.sessions.values() if session.subject.expires < now]:
            fleet.close(session, "its certificate expired")

    async def _set_gauges(self) -> None:
        coordinator, sessions = self._coordinator, self._coordinator.fleet.sessions
        self._gauges_due = time.monotonic() + _GAUGE_SECONDS
        enrolled, revoked, first_expiry = await in_thread(coordinator.members.census, AGENT)
        jobs = Counter(await in_thread(coordinator.jobs.count_by_state))
        live = Counter(runner.status()[0] for runner in coordinator.scheduler.runners.values())
        jobs["running"] = 0
        for state in metrics.JOB_STATES:
            metrics.JOBS.labels(state).set(jobs[state] + live[state])
        metrics.STORAGE_PAUSED.set(live["paused"])
        sitting_out = sum(bool(session.standing.sits_out) for session in sessions.values())
        agents = (len(sessions) - sitting_out, sitting_out, max(0, enrolled - revoked - len(sessions)), revoked)
        for state, number in zip(metrics.AGENT_STATES, agents, strict=True):
            metrics.AGENTS.labels(state).set(number)
        root_expiry = load_certificate(self._registrar.authority.root).not_valid_after_utc.timestamp()
        expiries = {"root": root_expiry, "coordinator": self._certificate.expires, "agent": first_expiry}
        for holder, expiry in expiries.items():
            metrics.EXPIRY.labels(holder).set(expiry or float("inf"))
