"""The global model: checking an update against it, and writing its successor slice by slice."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedge.blob import Blob
from fedge.tensors.layout import Array, Layout, NotFinite, Slice


@dataclass(frozen=True, slots=True)
class Model:
    layout: Layout
    blob: Blob

    @classmethod
    def of(cls, blob: Blob) -> "Model":
        return cls(Layout.read(blob), blob)

    def succeeded_by(self, blob: Blob) -> "Model":
        """Like `of`, but a layout that has not changed is not read again."""
        header = self.layout.header
        return Model(self.layout, blob) if blob.read(0, len(header)) == header else Model.of(blob)

    def check_finite(self) -> None:
        """First weights hold no NaN, and infinities only in buffers, such as an attention mask."""
        for piece in self.layout.slices:
            values = piece.read(self.blob)
            self._refuse(piece, values, np.isnan(values) if piece.is_buffer else ~np.isfinite(values))

    def check_layout(self, update: Blob) -> None:
        header = self.layout.header
        if update.size != self.layout.size or update.read(0, len(header)) != header:
            self.layout.check_matches(Layout.read(update))

    def distance_to(self, update: Blob) -> float:
        """The Euclidean distance over all floats. Raises BadPayload, naming the tensor, if the update is unusable."""
        self.check_layout(update)
        total = 0.0
        with np.errstate(all="ignore"):
            for piece in self.layout.slices:
                if piece.is_float:
                    total += self._squared_distance(piece, piece.read(update))
        return math.sqrt(total)

    def rewrite(self, compute: Callable[[Slice], Array], path: Path) -> "Model":
        """The model whose every slice is `compute(slice)`, rounded to that slice's dtype."""

        def pieces() -> Iterator[bytes | memoryview]:
            yield self.layout.header
            for piece in self.layout.slices:
                values = compute(piece).astype(piece.dtype, copy=False)
                if piece.is_float and not np.isfinite(values).all():
                    self.check_newly_finite(piece, values)
                yield values.view(np.uint8).data

        with np.errstate(all="ignore"):
            return Model(self.layout, Blob.write(pieces(), path))

    def _squared_distance(self, piece: Slice, values: Array) -> float:
        before = piece.read(self.blob)
        change = np.subtract(values, before, dtype=np.float32)
        # One pass gives the norm and, since any NaN or infinity would spoil it, the finite check too.
        squared = float(change @ change)
        if math.isfinite(squared):
            return squared
        self.check_newly_finite(piece, values)
        change = np.where(values == before, 0, values.astype(np.float64) - before.astype(np.float64))
        return float(change @ change)

    def check_newly_finite(self, piece: Slice, values: Array) -> None:
        self._refuse(piece, values, ~np.isfinite(values) & (values != piece.read(self.blob)))

    def _refuse(self, piece: Slice, values: Array, bad: Array) -> None:
        if bad.any():
            index = int(bad.argmax())
            name = self.layout.name_at(piece.offset + index * piece.dtype.itemsize)
            raise NotFinite(f"{name} holds {'NaN' if np.isnan(values[index]) else 'infinity'}")
