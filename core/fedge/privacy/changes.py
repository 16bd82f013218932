"""An update as its change to the model: measured, clipped, and in fixed point.

Each tensor has a unit of its own, a power of two. It is chosen from the tensor's reach, which is the fleet's sum of
weight x largest change. No sum of weighted changes can pass that, so none overflows, and nothing is clipped.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.tensors.layout import Array, Layout, Slice
from fedge.tensors.model import Model
from fedge.tensors.vector import is_trained
from fedge.worker_messages import Fault, WorkFailed

# A reach is a whole number of these. Any smaller, and float32 could not scale a change up to its lane.
_REACH_UNIT = 2.0**-96
_LARGEST_CHANGE = 2.0**128
REACH_LIMBS = 6
# Covers the rounding of a norm that was summed in float32.
_NORM_MARGIN = 1 + 2**-13

Take = Callable[[int, type], Array]


@dataclass(frozen=True)
class Stretch:
    """A slice, with the tensors that it passes through and where in it each begins."""

    piece: Slice
    tensors: Array
    starts: Array

    @property
    def lane(self) -> type:
        """Buffers are few, and a variance must not be rounded below zero, so they get the wider one."""
        return np.int32 if is_trained(self.piece) and self.piece.dtype.itemsize <= 4 else np.int64

    def spread(self, by_tensor: Array) -> Array:
        own = by_tensor[self.tensors]
        return own if len(own) == 1 else own.repeat(np.diff(self.starts, append=self.piece.count))


@lru_cache(4)
def stretches(layout: Layout) -> list[Stretch]:
    filled = np.flatnonzero([tensor.nbytes for tensor in layout.tensors])
    offsets, found = np.array(layout.offsets)[filled], []
    for piece in layout.slices:
        width = piece.dtype.itemsize
        first, end = offsets.searchsorted([piece.offset, piece.offset + piece.count * width - 1], "right")
        found.append(
            Stretch(piece, filled[first - 1 : end], (offsets[first - 1 : end] - piece.offset).clip(0) // width)
        )
    return found


class Change:
    """Raises BadPayload, naming the tensor, if the update is unusable."""

    def __init__(self, start: Model, update: Blob) -> None:
        start.check_layout(update)
        self.start, self._update = start, update
        self._largest, squared = np.zeros(len(start.layout.tensors)), 0.0
        with np.errstate(all="ignore"):
            for stretch in (every := stretches(start.layout)):
                change = self._read(stretch)
                if not math.isfinite(own := float(change @ change)):
                    start.check_newly_finite(stretch.piece, stretch.piece.read(update))
                    own = float(np.square(change, dtype=np.float64).sum())
                squared += own if stretch.piece.is_float else 0
                largest = np.maximum.reduceat(np.abs(change, out=change), stretch.starts)
                self._largest[stretch.tensors] = np.maximum(self._largest[stretch.tensors], largest)
        if not self._largest.max() < _LARGEST_CHANGE:
            raise WorkFailed(
                Fault.EXPLODED, f"exploded update: {start.layout.tensors[self._largest.argmax()].name} moved over 3e38"
            )
        self.norm = math.sqrt(squared)
        untrained = (each for each in every if not is_trained(each.piece))
        changed = [index for each in untrained for index in each.tensors if self._largest[index]]
        self.moved_buffer = start.layout.tensors[changed[0]].name if changed else None

    def reaches(self, weight: float) -> list[int]:
        return [math.ceil(Fraction(weight) * math.ceil(largest / _REACH_UNIT)) for largest in self._largest.tolist()]

    def clipped(self, clip: float, path: Path) -> Blob:
        if (factor := clip_factor(self.norm, clip)) == 1:
            return self._update
        return self.start.rewrite(lambda piece: moved(self.start, piece, factor * self._of(piece)), path).blob

    def in_fixed_point(self, weight: float, units: "Units") -> Iterator[Array]:
        factors = np.where(self._largest > 0, weight / np.where(units.sizes > 0, units.sizes, np.inf), 0)
        if (self._largest * factors > units.room).any() or self._largest[units.sizes == 0].any():
            raise FedgeError("its update does not fit the range that it was given, and it will not clip it")
        for stretch in units.sent:
            change = self._read(stretch)
            change *= stretch.spread(factors).astype(change.dtype)
            # Towards zero where the norm must not grow.
            yield (change if units.truncates else np.rint(change, out=change)).astype(stretch.lane)

    def _read(self, stretch: Stretch) -> Array:
        return self._of(stretch.piece, np.float32 if stretch.lane is np.int32 else np.float64)

    def _of(self, piece: Slice, dtype: type = np.float64) -> Array:
        return difference(self.start, piece, self._update, dtype)


@dataclass(frozen=True)
class Units:
    """For each tensor, what 1 stands for; 0 where no agent changed it, and it is not sent."""

    layout: Layout
    sizes: Array
    truncates: bool = False

    @classmethod
    def of_reaches(cls, layout: Layout, reaches: Sequence[int]) -> "Units":
        return cls(layout, _unit_sizes(layout, np.array([float(reach) * _REACH_UNIT for reach in reaches])))

    @classmethod
    def of_clip(cls, layout: Layout, clip: float, cohort: int) -> "Units":
        """They depend on no agent's data."""
        reaches = np.zeros(len(layout.tensors))
        for stretch in stretches(layout):
            reaches[stretch.tensors] = clip * cohort if is_trained(stretch.piece) else 0
        return cls(layout, _unit_sizes(layout, reaches), truncates=True)

    @classmethod
    def unpack(cls, layout: Layout, exponents: Sequence[int | None]) -> "Units":
        return cls(layout, np.array([0 if exponent is None else 2.0**exponent for exponent in exponents]))

    def pack(self) -> list[int | None]:
        return [round(math.log2(size)) if size else None for size in self.sizes.tolist()]

    @cached_property
    def sent(self) -> list[Stretch]:
        return [stretch for stretch in stretches(self.layout) if self.sizes[stretch.tensors].any()]

    @property
    def room(self) -> Array:
        return _room(self.layout)

    @property
    def nbytes(self) -> int:
        return sum(stretch.piece.count * np.dtype(stretch.lane).itemsize for stretch in self.sent)

    def reader(self, take: Take) -> Callable[[Slice], Array]:
        """The summed change of each slice, which must be asked for in order."""
        by_offset = {stretch.piece.offset: stretch for stretch in self.sent}

        def summed(piece: Slice) -> Array:
            if not (stretch := by_offset.get(piece.offset)):
                return np.zeros(piece.count)
            total: Array = take(piece.count, stretch.lane) * stretch.spread(self.sizes)
            return total

        return summed


def difference(start: Model, piece: Slice, update: Blob, dtype: type = np.float64) -> Array:
    before, after = piece.read(start.blob), piece.read(update)
    if piece.dtype == np.int64:
        return np.asarray(after - before, dtype)
    if not piece.is_buffer:
        return np.asarray(np.subtract(after, before, dtype=dtype))
    # A buffer may hold infinities, such as an attention mask.
    return np.asarray(np.subtract(after, before, out=np.zeros(piece.count, dtype), where=after != before, dtype=dtype))


def moved(start: Model, piece: Slice, change: Array) -> Array:
    """A slice of `start` with `change` added. Whole numbers go to the nearest, and 64-bit ones keep all their bits."""
    before = piece.read(start.blob)
    if piece.dtype == np.int64:
        return np.asarray(before + np.rint(change).astype(np.int64))
    change += before
    return change if piece.is_float else np.rint(change)


def clip_factor(norm: float, clip: float) -> float:
    return clip / max(clip, norm * _NORM_MARGIN)


def _room(layout: Layout) -> Array:
    """How many units each tensor's sum may have. The rest of its lane is for every agent's rounding."""
    room = np.ones(len(layout.tensors))
    for stretch in stretches(layout):
        room[stretch.tensors] = np.iinfo(stretch.lane).max * (1 - 2**-14)
    return room


def _unit_sizes(layout: Layout, reaches: Array) -> Array:
    _, exponents = np.frexp(reaches / _room(layout))
    return np.asarray(np.ldexp(np.sign(reaches), exponents))
