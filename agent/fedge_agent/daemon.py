"""`fedge-agent run`: the agent's parts put together, and the chores that come round every two seconds."""

import asyncio
import logging
import math
import os
import shutil
import signal
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from fedge.daemon.logs import about
from fedge.daemon.service import release_memory, report_to_systemd
from fedge.errors import FedgeError
from fedge.text import timestamp
from fedge.v1 import fleet_pb2 as pb
from fedge_agent import config, metrics
from fedge_agent.assignments import Assignments
from fedge_agent.connection import Connection
from fedge_agent.limits import Limits, hottest, is_on_battery
from fedge_agent.models.resources import Resources
from fedge_agent.models.sync import ModelSync
from fedge_agent.status import serve_status
from fedge_agent.uplink import Uplink
from fedge_agent.workers import Workers

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 2.0
# Of job output, for each heartbeat.
_MAX_LINES = 400


async def run_agent(state_dir: Path, config_file: Path) -> None:
    await Agent(state_dir, config_file).run()


class Agent:
    def __init__(self, state_dir: Path, config_file: Path) -> None:
        self._state_dir, self._config_file, self._config = state_dir, config_file, config.load(config_file)
        self._limits = Limits(state_dir / "usage")
        self._limits.look(self._config, datetime.now())
        self._uplink = Uplink(state_dir, config_file, lambda: self._config, self._standing, self._take)
        self._workers = Workers(state_dir, self._uplink.identity.subject.name, self._take_output)
        self._assignments: Assignments = Assignments(
            state_dir, lambda: self._config, self._limits, self._workers, self._uplink.identity_among_peers
        )
        self._models = ModelSync(
            Resources(state_dir, lambda: self._config, self._limits, self._workers, self._assignments.turn)
        )
        self._lines_left, self._sat_out = _MAX_LINES, ""
        _measure_device(state_dir)

    async def run(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._uplink.stay_connected())
                group.create_task(self._uplink.keep_certificate_fresh())
                group.create_task(self._do_chores())
                group.create_task(self._models.run())
                group.create_task(self._free_disk_once_deleted())
                group.create_task(serve_status(self._state_dir, self._status))
                group.create_task(report_to_systemd(self._doing))
        finally:
            await self._assignments.close()
            self._limits.budget.save()
            log.info("stopped")

    def _take(self, connection: Connection, message: pb.CoordinatorMessage) -> None:
        if message.HasField("models_changed"):
            self._models.hear_of_change(connection)
        else:
            self._assignments.take(connection, message)

    async def _free_disk_once_deleted(self) -> None:
        await self._uplink.until_deleted()
        try:
            await self._assignments.forget_all()
            await self._models.forget_all()
        except OSError as error:
            log.error("this agent has been deleted, but its files could not all be removed: %s", error)
        else:
            log.warning("this agent has been deleted, so its work, kept state and models have been removed")

    async def _do_chores(self) -> None:
        while True:
            self._apply_limits()
            self._uplink.clock.check(self._uplink.connection is not None)
            self._lines_left = _MAX_LINES
            self._assignments.turn.pass_on_if_stalled()
            if held := self._assignments.heartbeat():
                self._uplink.send(pb.AgentMessage(heartbeat=pb.Heartbeat(held=held)))
            else:
                release_memory()
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def _apply_limits(self) -> None:
        limits = self._limits
        limits.look(self._config, datetime.now())
        limits.budget.save()
        if (sits_out := limits.sits_out(self._config)) != self._sat_out:
            log.info(f"sitting out: {sits_out}" if sits_out else "taking work again")
            self._sat_out = sits_out
        metrics.SITTING_OUT.set(bool(sits_out))
        self._uplink.announce()
        if limits.forbids:
            self._assignments.decline_unfinished(limits.forbids)
        self._workers.tend(self._config, too_hot=bool(limits.too_hot), end_idle_now=bool(limits.forbids))

    def _reload(self) -> None:
        try:
            before, after = self._config, config.load(self._config_file)
        except (FedgeError, OSError) as error:
            log.error("keeping the settings as they were: %s", error)
            return
        log.info("reloaded %s", self._config_file)
        self._config = before if after == before else after
        if (after.coordinator, after.proxy) != (before.coordinator, before.proxy) or not self._uplink.connection:
            self._uplink.redial()
        self._apply_limits()
        self._models.reconsider()

    def _unapplied_edit(self) -> str:
        try:
            if config.load(self._config_file) == self._config:
                return ""
        except (FedgeError, OSError) as error:
            return f"it keeps its earlier settings, since {error}"
        how = f"`systemctl reload fedge-agent` or `kill -HUP {os.getpid()}`"
        return f"{self._config_file.name} has changed: apply it with {how}"

    def _standing(self) -> pb.Standing:
        settings = self._config
        sits_out = self._limits.sits_out(settings)
        return pb.Standing(
            datasets=settings.datasets, labels=settings.labels, device=settings.device, sits_out=sits_out
        )

    def _take_output(self, job_id: str, line: str) -> None:
        self._lines_left -= 1
        if self._lines_left < 0:
            return
        line = line if self._lines_left else "(more output than 200 lines a second is left out)"
        log.info("job %s printed: %s", job_id, line, extra=about(job_id))
        if self._config.share_logs and (length := len(line.encode())) <= self._limits.budget.left():
            self._limits.budget.spend(length)
            self._uplink.send(pb.AgentMessage(log=pb.Log(job=job_id, text=line)))

    def _doing(self) -> str:
        work = self._assignments.doing()
        notes = [self._uplink.problem, self._uplink.clock.fault, self._sat_out and f"sitting out: {self._sat_out}"]
        return "; ".join(filter(None, [*work, *self._models.doing(), *notes])) or "connected, and idle"

    def _status(self) -> dict[str, Any]:
        subject = self._uplink.identity.subject
        return {
            "name": subject.name,
            "running": True,
            "connected": self._uplink.connection is not None,
            "doing": "; ".join(filter(None, [self._doing(), self._unapplied_edit()])),
            "sits_out": self._sat_out,
            "models": self._models.status(),
            "sandboxed": self._config.confines,
            "certificate_expires": timestamp(subject.expires),
        }


def _measure_device(state_dir: Path) -> None:
    metrics.DISK_FREE.set_function(lambda: shutil.disk_usage(state_dir).free)
    metrics.MEMORY_AVAILABLE.set_function(lambda: psutil.virtual_memory().available)
    metrics.TEMPERATURE.set_function(lambda: hottest() or math.nan)
    metrics.ON_BATTERY.set_function(is_on_battery)
    metrics.WORKER_MEMORY.set_function(_memory_of_children)


def _memory_of_children() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_info().rss
    return total
