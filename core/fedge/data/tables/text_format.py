"""Finds a text table's delimiter, its header if it has one, and where its rows start."""

import csv
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedge.data.tables import cells
from fedge.data.tables.params import Params, column_key
from fedge.errors import FedgeError

MAX_TITLE_ROWS = 50
# A comma is the least telling, since numbers hold them too.
_DELIMITERS = "\t;|, "

Rows = list[list[str]]


@dataclass(frozen=True)
class TextFormat:
    delimiter: str
    names: list[str]
    # How many rows come before the data.
    skipped: int


def split_rows(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def find_format(lines: Sequence[str], params: Params) -> TextFormat:
    """`lines` are the first of the file."""
    readings: dict[str, Rows] = {}
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            readings[delimiter] = list(split_rows(lines, delimiter))
    # Words are divided by spaces too, so those count only where nothing else divides the rows.
    if any(_usual_width(rows) > 1 for delimiter, rows in readings.items() if delimiter != " "):
        readings.pop(" ", None)
    for delimiter, rows in readings.items() if isinstance(params.label, str) else ():
        if (header := _header(rows, params)) is not None:
            return TextFormat(delimiter, [cell.strip() for cell in rows[header]], header + 1)
    if not params.columns and isinstance(params.label, str):
        raise FedgeError(params.no_header())
    widths = {delimiter: width for delimiter, rows in readings.items() if (width := _usual_width(rows)) > 1}
    for delimiter, width in widths.items():
        names = params.names_by_position(width)
        for number, row in enumerate(readings[delimiter][:MAX_TITLE_ROWS]):
            if len(row) == width and filled(row) > 1 and len(names) <= width and not filled(row[len(names) :]):
                return TextFormat(delimiter, names, number)
    wanted = f", and [params] columns has {len(params.columns)}" if params.columns else ""
    raise FedgeError(f"it has no header, its rows have {next(iter(widths.values()), 1)} cells{wanted}")


def _usual_width(rows: Rows) -> int:
    widths = Counter(len(row) for row in rows if filled(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _header(rows: Rows, params: Params) -> int | None:
    """Its cells are sent to the coordinator, so a row of data must never be taken for it."""
    expected = set(map(column_key, params.columns))
    candidates = {}
    for number, row in enumerate(rows[:MAX_TITLE_ROWS]):
        keys = [column_key(cell) for cell in row]
        if params.could_be_header(keys) and 2 * len(expected & set(keys)) >= len(expected):
            candidates[number] = row
    if not candidates:
        return None
    # A title may mention the label too, but it has fewer cells.
    fullest = max(map(filled, candidates.values()))
    number, row = next((number, row) for number, row in candidates.items() if 3 * filled(row) >= 2 * fullest)
    # A class may have the label's name.
    recurs = any(other != row for at, other in candidates.items() if at > number)
    return None if recurs and any(cells.number(cells.fold(cell), ".") is not None for cell in row) else number
