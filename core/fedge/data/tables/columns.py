"""A table's columns, built from cells a stretch at a time so that the text is never all in memory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fedge.data.tables import cells
from fedge.data.tables.params import Params, column_key
from fedge.errors import FedgeError
from fedge.tensors.layout import Array

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Column:
    name: str
    # Float64, NaN where missing. In a text column each is a position in `words`.
    values: Array
    words: Sequence[str] | None = None

    @property
    def present(self) -> Array:
        found: Array = self.values[~np.isnan(self.values)]
        return found

    @property
    def kind(self) -> str | None:
        """None if it is empty, and so could be either."""
        return None if not len(self.present) else "numeric" if self.words is None else "text"

    def take(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows])

    def counts(self) -> dict[str, int]:
        values, counts = np.unique(self.present, return_counts=True)
        return dict(zip(self._spelled(values), counts.tolist(), strict=True))

    def positions_in(self, categories: Sequence[str], otherwise: float = np.nan) -> Array:
        """Each row's position among `categories`; NaN where it is missing."""
        position = {cells.category_key(category): index for index, category in enumerate(categories)}
        is_present, found = ~np.isnan(self.values), self.values.copy()
        values, rows = np.unique(self.values[is_present], return_inverse=True)
        known = [position.get(cells.category_key(word), otherwise) for word in self._spelled(values)]
        found[is_present] = np.array(known, np.float64)[rows]
        return found

    def _spelled(self, values: Array) -> list[str]:
        return [cells.spell(v) if self.words is None else self.words[int(v)] for v in values.tolist()]


class BadCell(FedgeError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


class ColumnBuilder:
    def __init__(self, name: str, params: Params, mark: str | None) -> None:
        self._name, self._mark, self._is_categorical = name, mark, params.is_categorical(column_key(name))
        self._missing = cells.MISSING | set(map(cells.category_key, params.missing_in(column_key(name))))
        self._numbers: list[Array] = []
        self._rows = 0
        # Each word's position and first spelling, by its folded form; and for each stretch, the rows with a word.
        self._words: dict[str, tuple[int, str]] = {}
        self._word_rows: list[tuple[Array, Array]] = []

    def add_numbers(self, numbers: Array) -> None:
        self._numbers.append(numbers)
        self._rows += len(numbers)

    def add(self, stretch: Sequence[str]) -> None:
        joined, has_commas = "".join(stretch), self._mark == ","
        # float() would take 1_2 for twelve, and a thousands mark for a decimal point.
        if "_" not in joined and not (has_commas and "." in joined):
            plain = (cell.replace(",", ".") for cell in stretch) if has_commas else stretch
            with suppress(ValueError):
                return self.add_numbers(np.array([float(cell or "nan") for cell in plain]))
        distinct = {cell: index for index, cell in enumerate(dict.fromkeys(stretch))}
        meanings = np.array([self._meaning(cell, stretch) for cell in distinct])
        numbers, words = meanings[[distinct[cell] for cell in stretch]].T
        rows = np.flatnonzero(words >= 0)
        self._word_rows.append((rows + self._rows, words[rows]))
        return self.add_numbers(numbers.copy())

    def finish(self) -> Column:
        values = np.concatenate([np.empty(0), *self._numbers])
        self._numbers.clear()
        values[np.isin(values, [n for cell in self._missing if (n := cells.number(cell, ".")) is not None])] = np.nan
        rows, words = (np.concatenate([[], *(pair[side] for pair in self._word_rows)]).astype(int) for side in (0, 1))
        absent = [self._words[word][0] for word in cells.MISSING_NUMBERS & self._words.keys()]
        strays, is_number = rows[~np.isin(words, absent)], ~np.isnan(values)
        if self._is_categorical or len(strays) > is_number.sum():
            numbers, positions = np.unique(values[is_number], return_inverse=True)
            values[is_number], values[rows] = positions + len(self._words), words
            spellings = [spelling for _, spelling in self._words.values()]
            return Column(self._name, values, [*spellings, *map(cells.spell, numbers.tolist())])
        if len(strays):
            raise BadCell(
                int(strays[0]),
                f"the column {self._name!r} has text among its numbers; correct the cell, or under [params] add it "
                "to missing, or the column to categorical",
            )
        if len(too_large := np.flatnonzero(np.abs(values) > _LARGEST)):
            raise BadCell(int(too_large[0]), f"the column {self._name!r} has an infinite value, or one beyond 3e38")
        return Column(self._name, values)

    def _meaning(self, cell: str, stretch: Sequence[str]) -> tuple[float, int]:
        """A number, or else the position of a word."""
        if (folded := cells.fold(cell)) in self._missing:
            return np.nan, -1
        try:
            if (value := cells.number(folded, self._mark)) is not None:
                return value, -1
        except cells.Ambiguous:
            if not self._is_categorical:
                raise BadCell(
                    self._rows + stretch.index(cell),
                    f"a comma in the column {self._name!r} could mark decimals or thousands; "
                    'set [params] decimal = "," or "."',
                ) from None
        return np.nan, self._words.setdefault(folded, (len(self._words), " ".join(cell.split())))[0]
