"""The coordinator's half of one secure sum. masking.proto describes the steps."""

import math
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import DTypeLike

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.reply import FellShort, Replies, Reply
from fedge.exchange.script import Ask, Script
from fedge.exchange.want import Want
from fedge.exchange.who import BestEffort
from fedge.exchange.work import MASKING, Work
from fedge.privacy import masks, shamir
from fedge.tensors.layout import Array
from fedge.text import count
from fedge.v1.masking_pb2 import Keys, Neighbours, Shares, Survivors

_MAX_KEYS_BYTES = 4096
_MAX_BYTES_OF_A_SHARE = 256


@dataclass(frozen=True, kw_only=True)
class _Masked(Want):
    noun = "masked replies"


class Total:
    """The survivors' numbers added up, to be read once, from start to end."""

    def __init__(self, name: str, replies: Mapping[str, Reply], unmasking: masks.Masks) -> None:
        self.name, self.agents = name, tuple(replies)
        self._parts, self._unmasking, self._offset = [reply.payload for reply in replies.values()], unmasking, 0

    def take(self, length: int, dtype: DTypeLike) -> Array:
        total = np.zeros(length, dtype)
        for part in self._parts:
            total += np.frombuffer(part.read(self._offset, total.nbytes), dtype)
        self._offset += total.nbytes
        return self._unmasking.apply(total)


class SecureSum:
    """A sum over `fewest` or more of `agents`. `options` tell them which numbers are wanted."""

    def __init__(self, number: int, agents: Collection[str], fewest: int, options: Mapping[str, Any]) -> None:
        self._name, self._left, self._fewest = secrets.token_hex(16), set(agents), fewest
        self._round, self._options = number, {**options, "sum": self._name}
        self._invited, self._needed = len(agents), 0
        self._neighbours: dict[str, set[str]] = {}
        self._sharers: Collection[str] = ()
        self._lost: dict[str, str] = {}

    def run(self, size: int) -> Script[Total]:
        """Each agent's numbers take `size` bytes. Raises FellShort."""
        replies = yield from self._step("keys", _MAX_KEYS_BYTES, _check_keys)
        keys = {agent: Keys.FromString(reply.payload.read()) for agent, reply in replies.items()}
        self._neighbours, self._needed = draw_graph(keys), masks.threshold(len(keys))
        most_bytes = (masks.degree(len(keys)) + 1) * _MAX_BYTES_OF_A_SHARE

        def neighbours(agent: str) -> Neighbours:
            return Neighbours(cohort=len(keys), keys={peer: keys[peer] for peer in self._neighbours[agent]})

        check = partial(_check_shares, self._neighbours.__getitem__)
        sealed = _shares((yield from self._step("shares", most_bytes, check, neighbours)))
        masked_with = {agent: self._neighbours_left(agent) for agent in self._left}

        def shares(agent: str) -> Shares:
            return Shares(by_agent={peer: sealed[peer][agent] for peer in masked_with[agent]})

        masked = yield from self._step("masked", size, partial(_check_size, size), shares)
        present = {agent: self._neighbours_left(agent) for agent in sealed}

        def survivors(agent: str) -> Survivors:
            return Survivors(count=len(masked), neighbours=sorted(present[agent]))

        check = partial(_check_shares, lambda agent: masked_with[agent] | {agent})
        # Those who leave now still count, so only the threshold matters.
        self._fewest = 0
        revealed = _shares((yield from self._step("unmask", most_bytes, check, survivors)))
        return Total(self._name, masked, masks.Masks(self._leftover_masks(keys, present, masked.keys(), revealed)))

    def _step(
        self,
        step: str,
        most_bytes: int,
        check: Callable[[Reply], Reply],
        letter: Callable[[str], Any] | None = None,
    ) -> Script[dict[str, Reply]]:
        fewest = max(self._fewest, self._needed)

        # A large cohort's letters would take much memory together, so each is made again, alike, when it is needed.
        @lru_cache(64)
        def letters(agent: str) -> dict[str, Blob]:
            return {"letter": Blob.of(letter(agent).SerializeToString(deterministic=True))} if letter else {}

        work = Work(MASKING, self._round, options={**self._options, "step": step}, inputs_for=letters)
        # `grace` must not cut off more than the graph is made to lose.
        enough = max(fewest, math.ceil((1 - masks.DROPOUTS) * len(self._neighbours)))
        who = BestEffort(min(enough, len(self._left)), frozenset(self._left))
        replies: Replies = yield Ask(work, who, _Masked(most_bytes=most_bytes, check=check))
        self._left = {reply.agent for reply in replies}
        self._lost |= replies.absent
        # Every secret that has gone into a mask must keep enough holders.
        owners = {"keys": (), "shares": self._left}.get(step, self._sharers)
        holders = (len(self._neighbours_left(owner)) + (owner in self._left) for owner in owners)
        if len(self._left) < fewest or min(holders, default=self._needed) < self._needed:
            left = f"{len(self._left)} of {count(self._invited, 'agent')}"
            raise FellShort(f"only {left} were left for a secure sum, too few to hide their parts", self._lost)
        self._sharers = owners
        return {reply.agent: reply for reply in replies}

    def _neighbours_left(self, agent: str) -> set[str]:
        return self._neighbours[agent] & self._left

    def _leftover_masks(
        self,
        keys: Mapping[str, Keys],
        present: Mapping[str, set[str]],
        survivors: Collection[str],
        revealed: Mapping[str, Mapping[str, bytes]],
    ) -> Iterator[tuple[bytes, bool]]:
        """Each survivor's own mask comes off. A dropout's pair masks go on, as it would have put them, and cancel."""
        for owner in present:
            holders = enumerate(sorted([owner, *self._neighbours[owner]]), start=1)
            shares = [(place, revealed[holder][owner]) for place, holder in holders if holder in revealed]
            secret = shamir.combine(dict(shares[: self._needed]))
            if owner in survivors and masks.derive(secret, self._name, "digest") == keys[owner].seed_digest:
                yield masks.derive(secret, self._name, "own"), False
                continue
            key = X25519PrivateKey.from_private_bytes(secret)
            if owner in survivors or key.public_key().public_bytes_raw() != keys[owner].masking:
                raise FellShort(f"a secure sum could not be unmasked: the shares of {owner}'s secret do not fit")
            for peer in present[owner]:
                yield masks.pair_mask(self._name, owner, key, peer, keys[peer].masking)


def draw_graph(agents: Collection[str]) -> dict[str, set[str]]:
    """The agents stand in a ring in a random order, and each is joined to the nearest on both sides."""
    ring, reach = secrets.SystemRandom().sample(list(agents), len(agents)), (masks.degree(len(agents)) + 1) // 2
    return {
        agent: {ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)} - {agent}
        for place, agent in enumerate(ring)
    }


def _shares(replies: Mapping[str, Reply]) -> dict[str, Mapping[str, bytes]]:
    return {agent: Shares.FromString(reply.payload.read()).by_agent for agent, reply in replies.items()}


def _check_keys(reply: Reply) -> Reply:
    offer = masks.parse(Keys, reply.payload.read())
    if len(offer.sealing) != 32 or len(offer.masking) != 32:
        raise FedgeError("its keys for masking are not valid")
    return reply


def _check_shares(wanted: Callable[[str], set[str]], reply: Reply) -> Reply:
    if masks.parse(Shares, reply.payload.read()).by_agent.keys() != wanted(reply.agent):
        raise FedgeError("its shares are not for the agents that it was given")
    return reply


def _check_size(size: int, reply: Reply) -> Reply:
    if reply.payload.size != size:
        raise FedgeError(f"its masked numbers have {reply.payload.size} bytes, not {size}")
    return reply
