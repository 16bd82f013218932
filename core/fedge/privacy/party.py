"""An agent's half of one secure sum. masking.proto describes the steps."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedge.errors import FedgeError
from fedge.link.identity import Identity
from fedge.privacy import masks, shamir, signing
from fedge.tensors.layout import Array
from fedge.v1.masking_pb2 import Keys, Neighbours, Shares, Survivors

# Each sealing key is used once, for one direction of one pair.
_NONCE = bytes(12)


class Party:
    """Each step works once, and in order. Only a simulation has no `identity`."""

    def __init__(self, name: str, agent: str, min_cohort: int, identity: Identity | None) -> None:
        self._name, self._agent, self._min_cohort, self._identity = name, agent, min_cohort, identity
        self._seed, self._masking_secret = shamir.new_secret(), shamir.new_secret()
        self._sealing = X25519PrivateKey.generate()
        self._masking = X25519PrivateKey.from_private_bytes(self._masking_secret)
        self._steps_left = ["unmask", "masked", "shares"]
        # For each agent, this one's share of its seed and then of its masking key.
        self._held: dict[str, bytes] = {}
        self._agreed: dict[str, bytes] = {}
        self._neighbours = Neighbours()

    @property
    def cohort(self) -> int:
        return self._neighbours.cohort

    def keys(self) -> bytes:
        offer = Keys(
            sealing=self._sealing.public_key().public_bytes_raw(),
            masking=self._masking.public_key().public_bytes_raw(),
            seed_digest=masks.derive(self._seed, self._name, "digest"),
        )
        if self._identity:
            signing.sign(offer, self._name, self._identity)
        return offer.SerializeToString()

    def trust(self, roots: str) -> None:
        """Those too, since the root may have been replaced after this sum began."""
        if self._identity and roots not in self._identity.roots:
            self._identity = replace(self._identity, roots=self._identity.roots + roots)

    def shares(self, letter: bytes) -> bytes:
        self._begin("shares")
        self._neighbours = masks.parse(Neighbours, letter)
        offers = self._neighbours.keys
        self._check_cohort(self.cohort)
        if self._agent in offers or len(offers) != masks.degree(self.cohort):
            raise FedgeError(f"a cohort of {self.cohort} should give it {masks.degree(self.cohort)} neighbours")
        for peer, offer in offers.items():
            if self._identity:
                signing.verify(offer, self._name, peer, self._identity.roots)
            self._agreed[peer] = masks.agree(self._sealing, offer.sealing)
        holders, needed = sorted([self._agent, *offers]), masks.threshold(self.cohort)
        halves = (shamir.split(secret, len(holders), needed) for secret in (self._seed, self._masking_secret))
        shares = {holder: of_seed + of_key for holder, of_seed, of_key in zip(holders, *halves, strict=True)}
        self._held[self._agent] = shares.pop(self._agent)
        sealed = {peer: self._seal(peer, peer).encrypt(_NONCE, share, None) for peer, share in shares.items()}
        return Shares(by_agent=sealed).SerializeToString()

    def masked(self, letter: bytes, numbers: Iterable[Array]) -> Iterator[Array]:
        """Changes `numbers` in place."""
        self._begin("masked")
        sealed = masks.parse(Shares, letter).by_agent
        self._check_enough_left(self.cohort, len(sealed))
        streams = [(masks.derive(self._seed, self._name, "own"), True)]
        for peer, share in sealed.items():
            try:
                self._held[peer] = self._seal(peer, self._agent).decrypt(_NONCE, share, None)
            except (InvalidTag, KeyError):
                raise FedgeError(f"the shares said to be from {peer[:80]} cannot be opened") from None
            peers_key = self._neighbours.keys[peer].masking
            streams.append(masks.pair_mask(self._name, self._agent, self._masking, peer, peers_key))
        return map(masks.Masks(streams).apply, numbers)

    def unmask(self, letter: bytes) -> bytes:
        self._begin("unmask")
        survivors = masks.parse(Survivors, letter)
        left = (self._held.keys() & survivors.neighbours) | {self._agent}
        self._check_enough_left(survivors.count, len(left) - 1)
        half = shamir.SECRET_BYTES
        chosen = {owner: both[:half] if owner in left else both[half:] for owner, both in self._held.items()}
        return Shares(by_agent=chosen).SerializeToString()

    def _begin(self, step: str) -> None:
        if self._steps_left[-1:] != [step]:
            raise FedgeError(f"it was asked for the step {step!r} of a secure sum twice, or out of turn")
        self._steps_left.pop()

    def _seal(self, peer: str, recipient: str) -> AESGCM:
        return AESGCM(masks.derive(self._agreed[peer], self._name, "seal for", recipient))

    def _check_enough_left(self, claimed: int, neighbours_left: int) -> None:
        self._check_cohort(min(claimed, self.cohort - (len(self._agreed) - neighbours_left)))
        if neighbours_left + 1 < masks.threshold(self.cohort):
            self._steps_left.clear()
            raise FedgeError("too few of its neighbours are left to hide its part of a sum")

    def _check_cohort(self, agents: int) -> None:
        if agents < self._min_cohort:
            self._steps_left.clear()
            raise FedgeError(f"it refuses a sum over {agents} agents; its minimum is {self._min_cohort}")
