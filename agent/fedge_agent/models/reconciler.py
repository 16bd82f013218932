"""Brings one model into line with the coordinator's order, and keeps trying until it is."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from fedge.daemon.threads import in_thread, stop
from fedge.errors import FedgeError
from fedge.text import count
from fedge.v1.rollout_pb2 import Order, Release
from fedge.worker_messages import Fault, WorkFailed
from fedge_agent import metrics
from fedge_agent.connection import LinkLost, TooLate
from fedge_agent.models.resources import NotForThisDevice, NotYet, Resources
from fedge_agent.models.shelf import Shelf, Shelved
from fedge_agent.models.trial import Trial
from fedge_agent.unexpected import system_fault

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0
# After a failure, which may have cost a download.
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 30.0, 6 * 3600.0
# A worker may die for reasons that have nothing to do with the model.
_SYSTEM_TRIES = 3


@dataclass(eq=False)
class Effort:
    """A version that is wanted, and is not yet in its place."""

    release: Release
    state: str = "fetching"
    reason: str = ""
    due: float = 0.0
    pause: float = _FIRST_RETRY_SECONDS
    system_faults: int = 0
    trial: Trial = field(init=False)


class Reconciler:
    def __init__(self, resources: Resources, shelf: Shelf, on_change: Callable[[], None]) -> None:
        self.shelf = shelf
        self.efforts: dict[str, Effort] = {}
        self._resources, self._on_change = resources, on_change
        # No order has an empty name, so the first one is always news.
        self._order, self._news = Order(), asyncio.Event()
        self._deleted: set[str] = set()
        self._under_way: tuple[str, asyncio.Task[None]] | None = None
        metrics.MODEL_VERSION.labels(shelf.name).set_function(lambda: shelf.current.number if shelf.current else 0)

    def follow(self, order: Order, deleted: Collection[str] = ()) -> None:
        self._deleted |= {*self.shelf.versions, *self.efforts}.intersection(deleted)
        if order != self._order or self._deleted:
            self._order = order
            self._wake()

    def reconsider(self) -> None:
        for effort in self.efforts.values():
            effort.due = 0
        self._wake()

    async def forget(self) -> None:
        self.follow(Order(name=self.shelf.name))
        if self._under_way:
            await stop(self._under_way[1])
        await in_thread(self.shelf.clear)

    async def run(self) -> None:
        # Its owner may have changed their mind while the agent was stopped.
        self._news.set()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS if self.efforts else None):
                    await self._news.wait()
            self._news.clear()
            try:
                await self._drop_unwanted()
                if self._order.name:
                    await self._settle()
            except Exception as error:
                system_fault(error, f"model {self.shelf.name}")
                asyncio.get_running_loop().call_later(_FIRST_RETRY_SECONDS, self._news.set)
                continue
            for effort in list(self.efforts.values()):
                is_due = effort.release.id not in self.shelf.versions and time.monotonic() >= effort.due
                if is_due and not self._news.is_set():
                    await self._attempt(effort)

    def _wake(self) -> None:
        self._news.set()
        wanted = _wanted(self._order) if self._resources.takes(self.shelf.name) else {}
        if self._under_way and self._under_way[0] not in wanted:
            self._under_way[1].cancel()

    async def _drop_unwanted(self) -> None:
        shelf, deleted = self.shelf, set(self._deleted)
        before = len(shelf.versions)
        if not self._resources.takes(shelf.name):
            await in_thread(shelf.clear)
        elif deleted:
            await in_thread(shelf.remove, deleted)
        self._deleted -= deleted
        if removed := before - len(shelf.versions):
            why = "as it was deleted" if deleted else "as `models` in agent.toml does not name it"
            log.info("model %s: removed %s, %s", shelf.name, count(removed, "version"), why)
            self._on_change()

    async def _settle(self) -> None:
        """Make the best use of what is on the shelf, and note what is missing."""
        order, shelf, trouble = self._order, self.shelf, ""
        before = shelf.current, list(shelf.versions), list(self.efforts)
        try:
            while (best := _best(order, shelf)) and best is not shelf.current:
                is_sound = shelf.current is not None and shelf.current.id not in order.withdrawn
                if await in_thread(shelf.switch, best, is_sound):
                    log.info("model %s: version %d is now current", shelf.name, best.number)
                else:
                    log.warning("model %s: the files of version %d are damaged", shelf.name, best.number)
            await in_thread(shelf.keep_only, list(_wanted(order)), list(order.withdrawn))
        except OSError as error:
            trouble = str(WorkFailed.of(error))
        missing = {key: release for key, release in _wanted(order).items() if trouble or key not in shelf.versions}
        self.efforts = {key: self.efforts.get(key) or self._effort(release) for key, release in missing.items()}
        for effort in self.efforts.values():
            if effort.release.id in shelf.versions:
                self._set_state(effort, "waiting", trouble)
        if before != (shelf.current, list(shelf.versions), list(self.efforts)):
            self._on_change()

    def _effort(self, release: Release) -> Effort:
        effort = Effort(release)
        effort.trial = Trial(self._resources, self.shelf, release, partial(self._set_state, effort))
        return effort

    async def _attempt(self, effort: Effort) -> None:
        task = asyncio.create_task(self._try(effort))
        self._under_way = effort.release.id, task
        try:
            await asyncio.wait([task])
        finally:
            self._under_way = None
            await stop(task)
        if not task.cancelled():
            task.result()

    async def _try(self, effort: Effort) -> None:
        try:
            await effort.trial.run()
        except LinkLost:
            return
        except NotYet as error:
            self._set_state(effort, "skipped" if isinstance(error, NotForThisDevice) else "waiting", str(error))
        except TooLate:
            self._put_off(effort, WorkFailed(Fault.UNFIT, "the coordinator cannot send its files just now"))
        except (FedgeError, OSError) as error:
            self._put_off(effort, WorkFailed.of(error))
        except Exception as error:
            self._put_off(effort, system_fault(error, f"model {self.shelf.name}"))
        else:
            metrics.MODEL_TRIALS.labels("passed").inc()
            self._news.set()

    def _put_off(self, effort: Effort, error: WorkFailed) -> None:
        """Trouble with the device says nothing against the model, and so does not count as a failure."""
        log.warning("model %s: version %d: %s", self.shelf.name, effort.release.number, error.in_full)
        effort.system_faults += error.fault == Fault.SYSTEM
        if error.fault == Fault.SYSTEM and effort.system_faults < _SYSTEM_TRIES:
            return
        state = "waiting" if error.fault.declines or error.fault == Fault.DATA else "failed"
        metrics.MODEL_TRIALS.labels(state).inc()
        effort.due, effort.pause = time.monotonic() + effort.pause, min(4 * effort.pause, _LONGEST_RETRY_SECONDS)
        self._set_state(effort, state, error.in_full if self._resources.config().share_logs else str(error))

    def _set_state(self, effort: Effort, state: str, reason: str) -> None:
        # A failure stands while it is tried again, so that an alert on it does not keep starting anew.
        is_retry = effort.state == "failed" and state in ("fetching", "checking")
        if not is_retry and (state, reason) != (effort.state, effort.reason):
            effort.state, effort.reason = state, reason
            self._on_change()


def _wanted(order: Order) -> dict[str, Release]:
    return {release.id: release for release in (order.run, order.canary) if release.id}


def _best(order: Order, shelf: Shelf) -> Shelved | None:
    """What to run now. A device that lacks the ordered version leaves a withdrawn one for the one before it."""
    choices = (shelf.versions.get(order.run.id), shelf.current, shelf.previous)
    return next((version for version in choices if version and version.id not in order.withdrawn), shelf.current)
