"""What both halves of a secure sum must agree on: the graph, the threshold, the keys and the masks."""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import TypeVar

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from google.protobuf.message import DecodeError, Message

from fedge.errors import FedgeError
from fedge.tensors.layout import Array

M = TypeVar("M", bound=Message)

# The shares of a cohort that may drop out of a sum, and that may tell the coordinator all they know (Bell et al. 2020).
# They fix the graph, so a change to any of these five numbers is a change of protocol.
DROPOUTS = 0.2
COLLUDERS = 1 / 3
_CHANCE_OF_FAILURE = Fraction(1, 500)
_CHANCE_OF_EXPOSURE = Fraction(1, 2**40)
# Up to here the threshold is over two thirds. Every larger cohort has another graph than it had in fedge 0.1.0.
LARGEST_SMALL_COHORT = 33

# The numbers, the mask and its zeros then stay in a core's cache together.
_BLOCK_BYTES = 128 * 1024
_ZEROS = memoryview(bytes(_BLOCK_BYTES))


@lru_cache(1024)
def degree(cohort: int) -> int:
    """Each agent's neighbours on the ring: the fewest that keep it hidden. That is 60 of 100, and 142 of 1,000."""
    if cohort <= LARGEST_SMALL_COHORT:
        log_of_cube = (cohort**3 - 1).bit_length()
        return min(cohort - 1, 2 * log_of_cube)
    # A ring gives each agent as many on one side as on the other.
    sparse = range(2, cohort - 1, 2)
    return next((neighbours for neighbours in sparse if _hides_everyone(cohort, neighbours)), cohort - 1)


@lru_cache(1024)
def threshold(cohort: int) -> int:
    """The shares that give a secret back, of those that an agent and its neighbours hold. Always over half."""
    holders = degree(cohort) + 1
    if cohort <= LARGEST_SMALL_COHORT:
        return 2 * holders // 3 + 1
    return _highest_threshold(cohort, holders)


def _highest_threshold(cohort: int, holders: int) -> int:
    """The most holders that every neighbourhood can count on, when each agent drops out by chance.

    When just that share drops out, a neighbourhood is less likely still to lose too many (Hoeffding, 1956).
    """
    neighbourhoods = 1 if holders == cohort else cohort
    leaving, of = _exactly(DROPOUTS).as_integer_ratio()
    allowed = math.floor(of**holders * _CHANCE_OF_FAILURE / neighbourhoods)
    ways = (math.comb(holders, left) * (of - leaving) ** left * leaving ** (holders - left) for left in range(holders))
    return sum(1 for _ in takewhile(lambda so_far: so_far <= allowed, accumulate(ways)))


def _hides_everyone(cohort: int, neighbours: int) -> bool:
    needed = _highest_threshold(cohort, neighbours + 1)
    # Otherwise one half could be told that an agent is there, and the other that it has left.
    if 2 * needed <= neighbours + 1:
        return False
    return _chance_of_a_cut(cohort, neighbours) + _chance_of_capture(cohort, neighbours, needed) <= _CHANCE_OF_EXPOSURE


def _chance_of_a_cut(cohort: int, neighbours: int) -> Fraction:
    """A bound. The honest survivors fall apart only at two gaps in the ring, each as long as an agent's reach."""
    return math.comb(cohort, 2) * (_exactly(DROPOUTS) + _exactly(COLLUDERS)) ** neighbours


def _chance_of_capture(cohort: int, neighbours: int, needed: int) -> Fraction:
    """A bound on the chance that some honest agent has `needed` colluders, or more, among its neighbours."""
    colluders = math.floor(cohort * _exactly(COLLUDERS))
    honest = cohort - colluders
    too_many = range(needed, neighbours + 1)
    ways = sum(math.comb(colluders, held) * math.comb(honest - 1, neighbours - held) for held in too_many)
    return Fraction(honest * ways, math.comb(cohort - 1, neighbours))


def _exactly(share: float) -> Fraction:
    """Every machine must come to the same degree and threshold, so nothing is rounded."""
    return Fraction(share).limit_denominator(100)


def derive(secret: bytes, *purpose: str) -> bytes:
    return HKDF(SHA256(), 16, None, "\0".join(("fedge", *purpose)).encode()).derive(secret)


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise FedgeError("a key for masking is not valid") from None


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise FedgeError(f"the {kind.__name__.lower()} for masking cannot be read") from None


def pair_mask(name: str, agent: str, key: X25519PrivateKey, peer: str, peers_key: bytes) -> tuple[bytes, bool]:
    """The key of the mask that two agents have in the sum `name`, and whether `agent` is the one that adds it."""
    return derive(agree(key, peers_key), name, "pair"), agent < peer


class Masks:
    """AES-CTR streams, each added to or taken from whole numbers that wrap round. Each goes on where it left off."""

    def __init__(self, streams: Iterable[tuple[bytes, bool]]) -> None:
        self._streams = [
            (Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), np.add if is_added else np.subtract)
            for key, is_added in streams
        ]
        self._buffer = bytearray(_BLOCK_BYTES + 16)

    def apply(self, values: Array) -> Array:
        """In place."""
        step = _BLOCK_BYTES // values.itemsize
        for start in range(0, len(values), step):
            block = values[start : start + step]
            zeros, mask = _ZEROS[: block.nbytes], np.frombuffer(self._buffer, values.dtype, len(block))
            for stream, combine in self._streams:
                stream.update_into(zeros, self._buffer)
                combine(block, mask, out=block)
        return values
