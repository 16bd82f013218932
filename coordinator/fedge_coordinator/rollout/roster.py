"""What is known of each device's models. A device is the authority on that, and says it again whenever it connects."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from fedge.daemon.threads import in_thread
from fedge.v1.rollout_pb2 import Holdings
from fedge_coordinator.live.fleet import Fleet
from fedge_coordinator.model_versions import Device, Holding
from fedge_coordinator.rollout.messages import holding_of
from fedge_coordinator.store.members import AGENT, MemberStore
from fedge_coordinator.store.registry import RegistryStore

# An agent that has not answered by then is of a version that knows no models, and must not hold a canary's seat.
_ANSWER_SECONDS = 60.0


@dataclass(frozen=True)
class Census:
    """The agents that are not revoked, at one moment."""

    agents: list[Device]
    holdings: Mapping[str, Mapping[str, Holding]]

    def devices(self, model: str) -> list[Device]:
        return [replace(a, holding=self.holdings.get(a.id, {}).get(model, Holding())) for a in self.agents]


class Roster:
    def __init__(self, store: RegistryStore, members: MemberStore, fleet: Fleet) -> None:
        self._store, self._members, self._fleet = store, members, fleet
        self._holdings = store.holdings()
        self._unsaved: dict[str, dict[str, Holding]] = {}
        self._labels: dict[str, dict[str, str]] = {}
        self._unanswered_since: dict[str, float] = {}

    def note_asked(self, member: str) -> None:
        self._unanswered_since.setdefault(member, self._fleet.now())

    def take(self, member: str, message: Holdings, known: Collection[str]) -> None:
        self._unanswered_since.pop(member, None)
        self._labels[member] = dict(message.labels)
        held = {model.name: holding_of(model) for model in message.models if model.name in known}
        if held != self._holdings.get(member, {}):
            self._holdings[member] = self._unsaved[member] = held

    def device(self, member: str, name: str, model: str) -> Device:
        """As it last described itself."""
        holding = self._holdings.get(member, {}).get(model, Holding())
        return Device(member, name, labels=self._labels.get(member, {}), holding=holding)

    async def census(self) -> Census:
        fleet, agents = self._fleet, []
        members, silent_since = await in_thread(self._members.all), fleet.now() - _ANSWER_SECONDS
        for member in (member for member in members if member.role == AGENT and not member.revoked):
            session = fleet.sessions.get(member.name)
            about = session.about() if session else json.loads(member.about)
            answers = session is not None and self._unanswered_since.get(member.id, silent_since) >= silent_since
            # After a restart, those that were online are given the time to return.
            is_online = answers or member.name in fleet.expected
            labels = self._labels.get(member.id, about.get("labels", {}))
            agents.append(Device(member.id, member.name, is_online, labels, about.get("datasets", ())))
        return Census(agents, dict(self._holdings))

    async def save(self) -> bool:
        """In batches, so that thousands of reports cost a few writes. Returns whether there was news."""
        if changes := dict(self._unsaved):
            await in_thread(self._store.save_holdings, changes)
            self._unsaved = {key: held for key, held in self._unsaved.items() if changes.get(key) is not held}
        return bool(changes)
