"""Shamir's secret sharing. The holders of a secret's shares are numbered from 1."""

import math
import secrets
from collections.abc import Mapping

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
    """With fewer shares than the threshold, the result is random."""
    product, numerator, denominator = math.prod(shares), 0, 1
    for holder, share in shares.items():
        divisor = holder * math.prod(other - holder for other in shares if other != holder)
        numerator = (numerator * divisor + int.from_bytes(share) * denominator) % _PRIME
        denominator = denominator * divisor % _PRIME
    return _encode(product * numerator * pow(denominator, -1, _PRIME))


def _encode(value: int) -> bytes:
    return (value % _PRIME).to_bytes(SECRET_BYTES)
