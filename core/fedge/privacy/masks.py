"""What both halves of a secure sum must agree on: the graph, the threshold, the keys and the masks."""

import math
from collections.abc import Iterable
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

# The numbers, the mask and its zeros then stay in a core's cache together.
_BLOCK_BYTES = 128 * 1024
_ZEROS = memoryview(bytes(_BLOCK_BYTES))


def degree(cohort: int) -> int:
    """Each agent's neighbours: all the others up to a cohort of 33, then 40 of 100, and 60 of 1,000."""
    return min(cohort - 1, 2 * math.ceil(3 * math.log2(cohort)))


def threshold(cohort: int) -> int:
    """The shares that give a secret back. With fewer than two thirds, lies about dropouts could unmask an agent."""
    return 2 * (degree(cohort) + 1) // 3 + 1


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
