"""Tells the coordinator what this device holds, and hands each order in the reply to its model's reconciler."""

import asyncio
import logging
from typing import Any

from fedge.daemon.threads import in_thread
from fedge.errors import BadInput
from fedge.text import check_name
from fedge.v1 import rollout_pb2 as pb
from fedge_agent import leftovers
from fedge_agent.connection import Connection, LinkLost, TooLate
from fedge_agent.job_folder import SAFE_ID
from fedge_agent.models import report
from fedge_agent.models.reconciler import Reconciler
from fedge_agent.models.resources import Resources
from fedge_agent.models.shelf import Shelf, names_on_disk
from fedge_agent.unexpected import system_fault

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0


class ModelSync:
    def __init__(self, resources: Resources) -> None:
        self._resources, self._must_sync = resources, asyncio.Event()
        self._reconcilers: dict[str, Reconciler] = {}

    def hear_of_change(self, connection: Connection) -> None:
        self._resources.connection = connection
        self._must_sync.set()

    def reconsider(self) -> None:
        """For when the owner's settings have changed."""
        for reconciler in self._reconcilers.values():
            reconciler.reconsider()
        self._must_sync.set()

    async def forget_all(self) -> None:
        for name in names_on_disk(self._resources.state_dir):
            reconciler = self._reconcilers.get(name)
            await (reconciler.forget() if reconciler else in_thread(Shelf(self._resources.state_dir, name).clear))

    def status(self) -> dict[str, Any]:
        return {name: f.shelf.current.number for name, f in self._reconcilers.items() if f.shelf.current}

    def doing(self) -> list[str]:
        return [
            f"model {name}, version {effort.release.number}: {effort.state}" + (effort.reason and f" ({effort.reason})")
            for name, reconciler in self._reconcilers.items()
            for effort in reconciler.efforts.values()
            if effort.state != "skipped"
        ]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for name in names_on_disk(self._resources.state_dir):
                await self._reconciler(name, group)
            while True:
                await self._must_sync.wait()
                self._must_sync.clear()
                try:
                    await self._follow_lineup(group)
                except Exception as error:
                    system_fault(error, "promoted models")
                    asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._must_sync.set)

    async def _follow_lineup(self, group: asyncio.TaskGroup) -> None:
        if lineup := await self._sync():
            orders = {order.name: order for order in lineup.orders if _is_sound(order)}
            deleted = set(lineup.deleted)
            for name in orders.keys() | self._reconcilers.keys():
                (await self._reconciler(name, group)).follow(orders.get(name, pb.Order(name=name)), deleted)
            await in_thread(leftovers.remove_jobs, self._resources.state_dir, deleted)

    async def _sync(self) -> pb.Lineup | None:
        if not (connection := self._resources.connection):
            return None
        models = map(report.holding, self._reconcilers.values())
        labels, jobs = self._resources.config().labels, leftovers.kept_jobs(self._resources.state_dir)
        try:
            return await connection.sync_models(pb.Holdings(labels=labels, models=models, jobs=jobs))
        except LinkLost:
            # The next connection brings a ModelsChanged of its own.
            return None
        except TooLate:
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._must_sync.set)
            return None

    async def _reconciler(self, name: str, group: asyncio.TaskGroup) -> Reconciler:
        if name not in self._reconcilers:
            shelf = Shelf(self._resources.state_dir, name)
            await in_thread(shelf.load)
            self._reconcilers[name] = Reconciler(self._resources, shelf, self._must_sync.set)
            group.create_task(self._reconcilers[name].run())
            self._must_sync.set()
        return self._reconcilers[name]


def _is_sound(order: pb.Order) -> bool:
    """Its name and ids become file names here."""
    releases = [release for release in (order.run, order.canary) if release.id]
    try:
        check_name(order.name)
        if not all(SAFE_ID.fullmatch(key) for release in releases for key in (release.id, release.job)):
            raise BadInput("its ids are not hexadecimal")
    except BadInput as error:
        log.warning("ignoring a model: %s", error)
        return False
    return True
