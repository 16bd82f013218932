"""The registry at work: it promotes, rolls back, answers devices, and carries out the canary's decisions."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.errors import BadInput, FedgeError
from fedge.link.identity import Subject
from fedge.text import listing, suggest
from fedge.v1 import fleet_pb2
from fedge.v1 import rollout_pb2 as pb
from fedge_coordinator import metrics
from fedge_coordinator.live.fleet import Fleet
from fedge_coordinator.model_versions import (
    KEPT_VERSIONS,
    Contents,
    RolloutPolicy,
    Version,
    on_trial,
    successors,
    to_retire,
    to_roll_back,
)
from fedge_coordinator.rollout import canary, messages, views
from fedge_coordinator.rollout.roster import Census, Roster
from fedge_coordinator.store.blobs import Damaged
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.store.registry import Entry, RegistryStore

log = logging.getLogger(__name__)

MAX_MODELS = 100
# Without news, a census is taken this often: for the devices that come and go, and for a canary's deadline.
_CANARY_SECONDS, _GAUGE_SECONDS = 2.0, 15.0


class Rollouts:
    def __init__(self, store: RegistryStore, members: MemberStore, fleet: Fleet) -> None:
        # Each model's versions, oldest first. They change only here, and only after the store has.
        self.models: dict[str, list[Version]] = {}
        self.roster = Roster(store, members, fleet)
        self._store, self._fleet, self._one_change = store, fleet, asyncio.Lock()
        self._census_due, self._may_be_stale = 0.0, False
        self._deleted = store.deleted_ids()
        self._load(store.versions())

    def versions_of(self, name: str) -> list[Version]:
        if name not in self.models:
            advice = suggest(name, self.models) if self.models else "`fedge model promote JOB` does that"
            raise BadInput(f"no model {name!r} has been promoted; {advice}")
        return self.models[name]

    async def check_promotion(
        self, name: str, job: str, round_number: int, source: str, policy: RolloutPolicy
    ) -> Version | None:
        """The version that this very promotion has already made, if nothing has replaced or damaged it."""
        versions = self.models.get(name, [])
        newest = next((version for version in reversed(versions) if version.has_files), None)
        is_same = newest and newest.policy == policy and newest.contents.is_made_from(job, round_number, source)
        if newest and is_same and await in_thread(self._store.is_sound, newest):
            return newest
        if trying := on_trial(versions):
            raise FedgeError(
                f"canaries are still trying version {trying.number} of {name}; "
                f"wait for that, or end it with `fedge model rollback {name}`"
            )
        if not versions and len(self.models) >= MAX_MODELS:
            raise FedgeError(f"a coordinator has at most {MAX_MODELS} models; give --name the name of one of them")
        return None

    async def promote(
        self, name: str, policy: RolloutPolicy, contents: Contents, files: Mapping[str, Blob], who: str
    ) -> Version:
        async with self._one_change:
            await self._refresh()
            if same := await self.check_promotion(name, contents.job, contents.round, contents.source, policy):
                return same
            earlier = self.models.get(name, [])
            state, number = "canary" if policy.canary else "live", len(earlier) + 1
            reason = "choosing canaries" if policy.canary else f"promoted by {who}"
            version = Version(secrets.token_hex(8), name, number, state, reason, time.time(), who, policy, contents)
            retired = self._superseded([*earlier, version])
            detail = f"version {number}: job {contents.job}, round {contents.round}, hash {contents.main_file[0]}"
            detail += f", canary {policy.canary * 100:g}%" * bool(policy.canary) + ", int8" * policy.int8
            self._may_be_stale = True
            await in_thread(self._store.add, version, files, retired, (who, "model promote", detail))
            self.models[name] = [*earlier, version]
            self._adopt(retired)
            metrics.ROLLOUTS.labels("promoted").inc()
            self._announce(self._fleet.sessions)
            if policy.canary:
                await self._tend_canary(version, await self.roster.census())
        return self.models[name][number - 1]

    async def roll_back(self, name: str, to: int, who: str) -> list[Version]:
        async with self._one_change:
            await self._refresh()
            chosen = to_roll_back(self.versions_of(name), to)
            if withdrawn := [replace(v, state="rolled_back", reason=f"{who} asked for it") for v in chosen]:
                numbers = listing((str(version.number) for version in withdrawn), KEPT_VERSIONS + 1)
                await self._change(withdrawn, (who, "model rollback", f"version {numbers}"))
                metrics.ROLLOUTS.labels("rolled_back").inc()
                self._announce(self._fleet.sessions)
            return withdrawn

    async def delete(self, name: str, who: str) -> list[Version]:
        async with self._one_change:
            await self._refresh()
            versions, self._may_be_stale = self.versions_of(name), True
            await in_thread(self._store.delete, versions, who)
            await self._refresh()
            views.forget_gauges(name)
            return versions

    async def hear_of_deletion(self) -> None:
        """Of a job. The devices then ask what they may free."""
        async with self._one_change:
            self._may_be_stale = True
            await self._refresh()

    def is_known_damaged(self, version: Version) -> bool:
        return self._store.is_known_damaged(version)

    def greet(self, agent: str) -> None:
        if self.models or self._deleted:
            self._announce([agent])

    def sync(self, caller: Subject, holdings: pb.Holdings) -> pb.Lineup:
        self.roster.take(caller.id, holdings, self.models)
        orders = (
            messages.order_for(versions, self.roster.device(caller.id, caller.name, name))
            for name, versions in self.models.items()
        )
        held = {*holdings.jobs, *(key for model in holdings.models for key in model.trials)}
        if deleted := held & self._deleted:
            deleted -= self._personal_jobs()
        return pb.Lineup(orders=filter(None, orders), deleted=sorted(deleted))

    def ordered_version(self, caller: Subject, version_id: str) -> Version | None:
        """None unless it is in this agent's lineup."""
        for name, versions in self.models.items():
            if any(version.id == version_id for version in versions):
                ordered = messages.ordered(versions, self.roster.device(caller.id, caller.name, name))
                return next((version for version in ordered.values() if version.id == version_id), None)
        return None

    async def file(self, version: Version, digest: str) -> Blob | None:
        name = next((name for name, (own, _) in version.contents.files.items() if own == digest), None)
        try:
            return await in_thread(self._store.file, version, name) if name else None
        except Damaged as damage:
            log.error("%s", damage)
            return None

    async def tend(self) -> None:
        """A chore. While a promotion saves its files, the others must not wait behind it."""
        if self._one_change.locked():
            return
        async with self._one_change:
            await self._refresh()
            if self.models and (await self.roster.save() or time.monotonic() > self._census_due):
                census, trying = await self.roster.census(), list(filter(None, map(on_trial, self.models.values())))
                self._census_due = time.monotonic() + (_CANARY_SECONDS if trying else _GAUGE_SECONDS)
                for version in trying:
                    await self._tend_canary(version, census)
                await in_thread(views.set_gauges, dict(self.models), census)

    async def _tend_canary(self, version: Version, census: Census) -> None:
        devices = [device for device in census.devices(version.name) if version.policy.selects(device.labels)]
        # Time that the coordinator spent down must not run out before the devices could come back.
        elapsed = time.time() - version.promoted if self._fleet.settled.is_set() else 0
        decision = await in_thread(canary.decide, version, devices, elapsed)
        canaries = version.canaries | {device.id for device in decision.invite}
        after = replace(version, state=decision.state, reason=decision.reason, canaries=canaries)
        if after.state != "canary":
            outcome = "canary_passed" if after.state == "live" else "canary_failed"
            entry = ("coordinator", f"model {outcome.replace('_', ' ')}", f"version {after.number}: {after.reason}")
            await self._change([after, *self._superseded([*self.models[after.name][:-1], after])], entry)
            metrics.ROLLOUTS.labels(outcome).inc()
            log.info("model %s: version %d is %s: %s", after.name, after.number, after.state, after.reason)
            self._announce(self._fleet.sessions)
        elif decision.invite:
            await self._change([after], None)
            self._announce(device.name for device in decision.invite)
        else:
            self._adopt([after])

    async def _change(self, changed: Sequence[Version], entry: Entry | None) -> None:
        self._may_be_stale = True
        await in_thread(self._store.change, changed, entry)
        self._adopt(changed)

    def _superseded(self, versions: Sequence[Version]) -> list[Version]:
        """Those that lose their files: the oldest, and any that nobody could return to."""
        is_old = f"its files were removed, as {KEPT_VERSIONS} newer versions are kept"
        reasons = [(version, is_old) for version in to_retire(versions)]
        damaged = [v for v in versions if v.has_files and self.is_known_damaged(v) and successors(versions, v)]
        reasons += [(version, "its files were damaged") for version in damaged]
        return [replace(version, state="retired", reason=reason) for version, reason in reasons]

    def _personal_jobs(self) -> set[str]:
        """A device makes a personal model from what it kept of the job, so that outlives the job."""
        versions = (version for versions in self.models.values() for version in versions)
        return {version.contents.job for version in versions if version.has_files and version.contents.is_personal}

    def _adopt(self, changed: Sequence[Version]) -> None:
        for version in changed:
            self.models[version.name] = [version if v.id == version.id else v for v in self.models[version.name]]
        self._may_be_stale = False

    async def _refresh(self) -> None:
        """A write may have committed although its caller hung up, or the database's answer was lost."""
        if self._may_be_stale:
            self._deleted = await in_thread(self._store.deleted_ids)
            self._load(await in_thread(self._store.versions))
            self._may_be_stale = False
            self._announce(self._fleet.sessions)

    def _load(self, versions: Iterable[Version]) -> None:
        self.models = {}
        for version in versions:
            self.models.setdefault(version.name, []).append(version)

    def _announce(self, agents: Iterable[str]) -> None:
        self._census_due = 0.0
        for session in filter(None, map(self._fleet.sessions.get, list(agents))):
            self.roster.note_asked(session.subject.id)
            self._fleet.send(session.name, fleet_pb2.CoordinatorMessage(models_changed=fleet_pb2.ModelsChanged()))
