"""What leaves a device in a job with `[privacy]`. It runs in the agent's daemon, out of job code's reach."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.named_sums import Descriptions, NamedSums, Number, Scores
from fedge.exchange.reply import Reply
from fedge.exchange.want import weight_of
from fedge.exchange.work import DESCRIBE, EVALUATE, TRAIN, fingerprint
from fedge.link.identity import Identity
from fedge.privacy import sparse
from fedge.privacy.changes import REACH_LIMBS, Change, Units, clip_factor
from fedge.privacy.party import Party
from fedge.settings.privacy import FACTS_ESCAPE, Privacy
from fedge.tensors import whole_numbers
from fedge.tensors.layout import Array
from fedge.tensors.model import Model
from fedge.worker_messages import Fault, Request, WorkFailed

Options = Mapping[str, Any]

_NOTHING = Blob.of(b"")
# The logarithm of a norm is summed in these steps.
LOG_NORM_STEPS = 1024
# In that sum a norm counts as at most this many usual ones, so that no agent raises its own limit.
_MOST_USUAL_NORMS = 2
# A device tells what a result is from the work that made it, since it cannot take the coordinator's word for that.
_NAMED_SUMS: dict[str, type[NamedSums]] = {DESCRIBE: Descriptions, EVALUATE: Scores}


@dataclass(frozen=True)
class _Work:
    fingerprint: str
    reply: Reply
    tally: Mapping[str, Number]
    change: Change | None


@dataclass
class _Sum:
    name: str
    party: Party
    # For each step that has been answered, the digest of what was asked, and the answer.
    answers: dict[str, tuple[str, Blob]] = field(default_factory=dict)


class Guard:
    """One for each job on a device. Only a simulation has no `identity`."""

    def __init__(self, rules: Privacy, agent: str, identity: Callable[[], Identity | None]) -> None:
        self._rules, self._agent, self._identity = rules, agent, identity
        self._work: _Work | None = None
        self._sum: _Sum | None = None

    def release(self, request: Request, model: Blob | None, reply: Reply, path: Path) -> Reply:
        """What may be sent of a worker's `reply`. `model` is the one that it was given."""
        rules, self._work, self._sum = self._rules, None, None
        named = _NAMED_SUMS.get(request.kind, NamedSums)
        change = Change(Model.of(model), reply.payload) if model and request.kind == TRAIN else None
        if rules.is_differential:
            reply = (
                self._withhold_description(reply) if named is Descriptions else self._withhold(request, reply, change)
            )
        if not rules.secure_aggregation:
            return replace(reply, payload=change.clipped(rules.clip, path)) if change else reply
        try:
            tally = named.contribute(reply)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise FedgeError(f"what its {request.kind}() returned cannot be masked") from None
        self._work = _Work(fingerprint(request.kind, request.round, request.options), reply, tally, change)
        return Reply(self._agent, int(named.has_a_part(reply)), {}, 0, _NOTHING, state_was_lost=reply.state_was_lost)

    def answer(self, options: Options, letter: Blob | None, path: Path) -> Blob:
        """One step of a secure sum over the work that was last released. Asked again, it gives the same answer."""
        step, text, work = options["step"], (letter or _NOTHING).read(), self._work
        if work and step == "keys" and not (self._sum and self._sum.name == options["sum"]):
            _check_for_explosion(work.change, options.get("largest_norm"))
            party = Party(options["sum"], self._agent, self._rules.min_cohort, self._identity())
            self._sum = _Sum(options["sum"], party)
        if not (work and self._sum) or (work.fingerprint, self._sum.name) != (options["work"], options["sum"]):
            raise WorkFailed(Fault.UNFIT, "it has restarted, and so has lost its keys for this sum")
        asked, party = fingerprint(step, 0, [options, letter and letter.digest]), self._sum.party
        if step in self._sum.answers and self._sum.answers[step][0] == asked:
            return self._sum.answers[step][1]
        if identity := self._identity():
            party.trust(identity.roots)
        if step == "masked":
            masked = party.masked(text, self._numbers(work, options, party.cohort))
            answer = Blob.write((values.view(np.uint8).data for values in masked), path)
        else:
            answer = Blob.of(
                {"keys": lambda _: party.keys(), "shares": party.shares, "unmask": party.unmask}[step](text)
            )
        self._sum.answers[step] = asked, answer
        return answer

    def _withhold_description(self, reply: Reply) -> Reply:
        """Under differential privacy, only the shape of an input leaves."""
        if json.loads(reply.payload.read())["facts"] is not None and not self._rules.public_facts:
            raise FedgeError(FACTS_ESCAPE)
        return Reply(self._agent, 0, {}, 0, reply.payload)

    def _withhold(self, request: Request, reply: Reply, change: Change | None) -> Reply:
        """Under differential privacy, only a change leaves, which is then clipped."""
        if not change:
            raise WorkFailed(Fault.UNFIT, f"under differential privacy it does not {request.kind}")
        if change.moved_buffer:
            raise FedgeError(buffer_escapes(change.moved_buffer))
        return Reply(self._agent, 1, {}, 0, reply.payload)

    def _numbers(self, work: _Work, options: Options, cohort: int) -> Iterable[Array]:
        """A head that shows whether the masks cancelled and the table was large enough, the table, and the rest."""
        if not 0 <= options["cells"] <= sparse.MAX_CELLS or cohort > sparse.MAX_AGENTS:
            raise FedgeError("the secure sum that it was asked for is over the limit of size")
        head = np.array([1, sparse.count_entries(work.tally)], np.uint64)
        return itertools.chain(
            [head, sparse.encode(work.tally, options["cells"], options["sum"])], self._rest(work, options, cohort)
        )

    def _rest(self, work: _Work, options: Options, cohort: int) -> Iterable[Array]:
        change, weight = work.change, weight_of(work.reply, bool(options.get("by_samples")))
        if not change:
            return [_integers(work.reply.payload, options["integers"], cohort)] if options.get("integers") else []
        if self._rules.is_differential:
            units = Units.of_clip(change.start.layout, self._rules.clip, options["most_agents"])
            return change.in_fixed_point(clip_factor(change.norm, self._rules.clip), units)
        if "units" in options:
            return change.in_fixed_point(weight, Units.unpack(change.start.layout, options["units"]))
        counted = min(change.norm, _MOST_USUAL_NORMS * options.get("usual_norm", 0) or math.inf)
        size = [1, round(math.log(counted) * LOG_NORM_STEPS)] if counted else [0, 0]
        norm = sparse.to_limbs([math.ceil(change.norm * 2**64)], REACH_LIMBS)
        return [np.array(size, np.int64), norm, sparse.to_limbs(change.reaches(weight), REACH_LIMBS)]


def buffer_escapes(name: str) -> str:
    return (
        f"{name} is a statistic of the data, which differential privacy does not cover; use GroupNorm or LayerNorm, "
        "or keep it on the devices with [method] name = 'fedbn' or [model] private"
    )


def _check_for_explosion(change: Change | None, largest_norm: float | None) -> None:
    if change and largest_norm and change.norm > largest_norm:
        raise WorkFailed(
            Fault.EXPLODED,
            f"exploded update: its norm is over {largest_norm:.3g}, the limit from [agents] max_norm_ratio",
        )


def _integers(payload: Blob, length: int, cohort: int) -> Array:
    values = np.array(whole_numbers.unpack(payload.read(), length), np.int64)
    if max(int(values.max()), -int(values.min())) >= 2**63 // cohort:
        raise FedgeError(f"its sums are too large to be added to those of {cohort - 1} others")
    return values
