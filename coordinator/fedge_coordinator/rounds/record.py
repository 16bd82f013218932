"""A round as `fedge job show --json` gives it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedge.exchange.reply import Cause, Replies
from fedge.exchange.script import Ask
from fedge_coordinator.rounds.attendance import Stamp
from fedge_coordinator.rounds.plan import Commit
from fedge_coordinator.rounds.pooling import pool_metrics

# Each of these would tell who, or how many, were in a secret sample.
_SECRET = {
    "agents": [],
    "rejected": [],
    "bytes_up": 0,
    "bytes_down": 0,
    "time": {},
    "sites": {},
    "work": [],
    "causes": {},
}


@dataclass
class Tally:
    """What a driver counts over the exchanges of one round."""

    bytes_up: int = 0
    bytes_down: int = 0
    # Combining the replies, and saving the round before.
    coordinator_seconds: float = 0.0
    _rejected: dict[str, tuple[str, Cause]] = field(default_factory=dict)
    _rejected_optional: dict[str, tuple[str, Cause]] = field(default_factory=dict)
    _tried_again: set[str] = field(default_factory=set)
    _lost_state: set[str] = field(default_factory=set)

    def add_exchange(self, ask: Ask, replies: Replies) -> None:
        where = f"in {ask.work.kind}: " if ask.want.is_optional else ""
        rejected = {agent: (where + reason, replies.causes[agent]) for agent, reason in replies.absent.items()}
        if ask.want.is_optional:
            self._rejected_optional |= rejected
        else:
            self._tried_again.update(reply.agent for reply in replies if reply.agent in self._rejected)
            self._rejected |= rejected
            self._lost_state.update(reply.agent for reply in replies if reply.state_was_lost)

    def record(self, commit: Commit, seconds: float) -> dict[str, Any]:
        sites: dict[str, dict[str, Any]] = {
            update.agent: {
                "samples": update.samples,
                "seconds": round(update.seconds, 4),
                "metrics": pool_metrics([update], "train_"),
            }
            for update in commit.updates
            if update.agent
        }
        for evaluation in (each for each in commit.evaluations if each.agent):
            site = sites.setdefault(evaluation.agent, {"metrics": {}})
            site["test_samples"] = evaluation.samples
            site["metrics"] |= pool_metrics([evaluation])
        # One that left only once its update was safe, as in a secure sum's last step, has cost the round nothing.
        harmless = commit.stamps.keys() - self._tried_again
        rejected = self._rejected_optional | {a: why for a, why in self._rejected.items() if a not in harmless}
        record = {
            "round": commit.checkpoint.round,
            "seconds": round(seconds, 6),
            "agents": [agent for update in commit.updates for agent in update.agents],
            "rejected": [{"agent": agent, "reason": rejected[agent][0]} for agent in sorted(rejected)],
            "causes": {agent: cause.value for agent, (_, cause) in rejected.items()},
            "metrics": commit.metrics,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "time": self._split(commit, seconds),
            "sites": sites,
            "work": _by_stamp(commit.stamps),
            **({"lost_state": sorted(self._lost_state)} if self._lost_state else {}),
            **({"method": commit.details} if commit.details else {}),
            **({"privacy": commit.privacy} if commit.privacy else {}),
        }
        return record | _SECRET if commit.privacy.get("secret_sample") else record

    def _split(self, commit: Commit, seconds: float) -> dict[str, float]:
        """Where the time went. An exchange lasts as long as its slowest agent, and the parts sum to the whole."""
        claimed = {
            "training": max((update.seconds for update in commit.updates), default=0),
            "evaluation": max((evaluation.seconds for evaluation in commit.evaluations), default=0),
            "coordinator": self.coordinator_seconds,
            "transfer_and_waiting": seconds,
        }
        parts = {}
        for name, part in claimed.items():
            parts[name] = round(max(0, min(part, seconds)), 4)
            seconds -= parts[name]
        return parts


def _by_stamp(stamps: Mapping[str, Stamp]) -> list[dict[str, Any]]:
    agents: dict[Stamp, list[str]] = {}
    for agent, stamp in stamps.items():
        agents.setdefault(stamp, []).append(agent)
    return [{"round": stamp.round, "digest": stamp.digest, "agents": names} for stamp, names in agents.items()]
