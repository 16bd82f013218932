from blake3 import blake3


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that depends on `parts` alone, in every process and on every machine."""
    return int.from_bytes(blake3(repr(parts).encode()).digest(8)) >> 1
