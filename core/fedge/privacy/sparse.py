"""Named numbers in a table that can be added to another, so that a sum hides even which names each agent had.

It is an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011). Each entry is added to four cells. In the sum,
a cell that holds one name alone gives it away, and taking that out of its other cells frees more.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction

import numpy as np

from fedge.errors import FedgeError
from fedge.exchange.named_sums import LARGEST, WHOLE_BITS, Number
from fedge.tensors.layout import Array

# Whole numbers of any size travel as limbs of 48 bits in lanes of 64, which leaves room for the sum of this many.
MAX_AGENTS = 2**16
_LIMB_BYTES = 6
CELL_LIMBS = 14
MAX_CELLS = 2**20
_PLACES = 4
# A name is cut into pieces. A piece is its own checksum, the name's hash, its place in the name, and its text.
_CHECK, _NAME, _INDEX, _TEXT = 6, 10, 2, 24
_PIECE_BYTES = _CHECK + _NAME + _INDEX + _TEXT
# A cell is a count, a sum of pieces and a sum of values, each with room for this many bits of carry.
_CARRY_BITS = 24
_VALUE_SHIFT = _CARRY_BITS + 8 * _PIECE_BYTES + _CARRY_BITS
_FRACTION_BITS = 112
# Added to a value, which is then never negative.
_OFFSET = 1 << _FRACTION_BITS + WHOLE_BITS


def to_limbs(numbers: Iterable[int], limbs: int) -> Array:
    packed = np.frombuffer(b"".join(number.to_bytes(limbs * _LIMB_BYTES, "little") for number in numbers), np.uint8)
    return np.pad(packed.reshape(-1, _LIMB_BYTES), ((0, 0), (0, 8 - _LIMB_BYTES))).view("<u8").ravel()


def from_limbs(lanes: Array, limbs: int) -> list[int]:
    shifts = range(0, 8 * _LIMB_BYTES * limbs, 8 * _LIMB_BYTES)
    return [sum(map(int.__lshift__, row, shifts)) for row in lanes.reshape(-1, limbs).tolist()]


def count_entries(names: Iterable[str]) -> int:
    return sum(len(name.encode()) // _TEXT + 1 for name in names)


def cells_for(entries: float) -> int:
    """A table of this size cannot be read about once in 3,000 times."""
    return math.ceil(entries * 0.4 + 12) * _PLACES


def encode(numbers: Mapping[str, Number], cells: int, salt: str) -> Array:
    table = [0] * cells
    for name, number in numbers.items() if cells else ():
        if not -LARGEST < number < LARGEST:
            raise FedgeError(f"one of its statistics is not finite, or is over {LARGEST:.0e}, and cannot be masked")
        value = round(Fraction(number) * 2**_FRACTION_BITS)
        for piece in _pieces(name):
            for place in _places(piece, cells, salt):
                table[place] += 1 + (int.from_bytes(piece) << _CARRY_BITS) + (value + _OFFSET << _VALUE_SHIFT)
    return to_limbs(table, CELL_LIMBS)


def decode(lanes: Array, salt: str) -> dict[str, Fraction] | None:
    """None if the table was too small."""
    table = from_limbs(lanes, CELL_LIMBS)
    texts: dict[bytes, dict[bytes, bytes]] = {}
    values: dict[bytes, Fraction] = {}
    waiting = list(range(len(table)))
    while waiting:
        if not (piece := _sole_piece(cell := table[place := waiting.pop()])):
            continue
        if place not in (places := _places(piece, len(table), salt)) or any(table[other] < cell for other in places):
            return None
        name, index, text = piece[_CHECK:][:_NAME], piece[_CHECK + _NAME :][:_INDEX], piece[-_TEXT:]
        texts.setdefault(name, {})[index] = text
        values[name] = Fraction((cell >> _VALUE_SHIFT) - cell % 2**_CARRY_BITS * _OFFSET, 2**_FRACTION_BITS)
        for other in places:
            table[other] -= cell
        waiting += places
    if any(table):
        return None
    joined = {name: b"".join(text for _, text in sorted(pieces.items())) for name, pieces in texts.items()}
    return dict(sorted((text.rstrip(b"\0").decode(errors="replace"), values[name]) for name, text in joined.items()))


def _pieces(name: str) -> Iterator[bytes]:
    text = name.encode()
    if len(text) >= _TEXT << 8 * _INDEX:
        raise FedgeError("one of its facts has over 1.5 MB of text, and cannot be masked")
    digest = _hash(text, _NAME)
    for index in range(count_entries([name])):
        body = digest + index.to_bytes(_INDEX) + text[index * _TEXT : (index + 1) * _TEXT].ljust(_TEXT, b"\0")
        yield _hash(body, _CHECK) + body


def _sole_piece(cell: int) -> bytes | None:
    pieces, count = divmod(cell % 2**_VALUE_SHIFT, 2**_CARRY_BITS)
    if not count or pieces % count or (pieces // count).bit_length() > 8 * _PIECE_BYTES:
        return None
    piece = (pieces // count).to_bytes(_PIECE_BYTES)
    return piece if piece[:_CHECK] == _hash(piece[_CHECK:], _CHECK) else None


def _places(piece: bytes, cells: int, salt: str) -> list[int]:
    """One in each quarter of the table."""
    digest, quarter = _hash(salt.encode() + piece, 8 * _PLACES), cells // _PLACES
    return [part * quarter + int.from_bytes(digest[8 * part : 8 * part + 8]) % quarter for part in range(_PLACES)]


def _hash(data: bytes, length: int) -> bytes:
    return hashlib.blake2b(data, digest_size=length).digest()
