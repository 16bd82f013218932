"""Shamir's secret sharing. The holders of a secret's shares are numbered from 1."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

_PRIME = 2**255 - 19
SECRET_BYTES = 32


def new_secret() -> bytes:
    return _encode(secrets.randbelow(_PRIME))


def split(secret: bytes, holders: int, threshold: int) -> list[bytes]:
    coefficients = [*(secrets.randbelow(_PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = []
    for holder in range(1, holders + 1):
        value = 0
        for coefficient in coefficients:
            value = value * holder + coefficient
        shares.append(_encode(value))
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """With fewer shares than the threshold, the result is random.

    Lagrange's weights for the holders 1 to n are signed binomials. Each absent holder then costs one more factor.
    """
    last = max(shares, default=0)
    absent = [holder for holder in range(1, last) if holder not in shares]
    weights = _weights_of_all(last)
    total = 0
    for holder, share in shares.items():
        correction = math.prod([other - holder for other in absent])
        total += int.from_bytes(share) * weights[holder] * correction
    return _encode(total * pow(math.prod(absent), -1, _PRIME))


@lru_cache(256)
def _weights_of_all(holders: int) -> dict[int, int]:
    return {holder: math.comb(holders, holder) * (1 if holder % 2 else -1) for holder in range(1, holders + 1)}


def _encode(value: int) -> bytes:
    return (value % _PRIME).to_bytes(SECRET_BYTES)
