"""`--split column:C`: a table's rows, written out as one folder for each value of a column."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedge.errors import BadInput
from fedge.text import suggest
from fedge_admin.simulation.options import MAX_AGENTS

_SUFFIXES = (".csv", ".tsv", ".parquet")
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20


class _Table(NamedTuple):
    values: set[str]
    # Writes the rows that have this value to a file.
    write: Callable[[str, Path], object]


def split_by_column(dataset: Path, column: str, folder: Path) -> None:
    """Each agent's folder has a file for each of the dataset's tables, with the same name and form."""
    found = [path for path in sorted(dataset.glob("[!.]*")) if path.suffix.lower() in _SUFFIXES]
    if not (paths := [dataset] if dataset.is_file() else found):
        raise BadInput(f"--split column:{column} needs a table, and {dataset} holds no {', '.join(_SUFFIXES)} file")
    tables = {path: (_parquet if path.suffix.lower() == ".parquet" else _text)(path, column) for path in paths}
    values = sorted({value for table in tables.values() for value in table.values})
    if not 0 < len(values) <= MAX_AGENTS:
        raise BadInput(f"the column {column!r} has {len(values)} values; a simulation takes 1 to {MAX_AGENTS} agents")
    for value in values:
        name = re.sub(r"[^\w.+-]+", "-", value).lstrip("._")[:60] or "blank"
        while (folder / name).exists():
            name += "+"
        (folder / name).mkdir(parents=True)
        for path, table in tables.items():
            table.write(value, folder / name / path.name)


def _text(path: Path, column: str) -> _Table:
    """Rows are copied byte for byte, under the title rows and the header, so the task reads them as it would."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        lines = file.readlines()
    header, delimiter, position = _find_header(path, lines, column)
    rows: dict[str, list[str]] = defaultdict(list)
    for number, cells, row in _rows(path, lines, header + 1, delimiter):
        if any(map(str.strip, cells)):
            if len(cells) <= position:
                raise BadInput(f"{path}: line {number} ends before the column {column!r}")
            rows[unicodedata.normalize("NFC", cells[position]).strip().lower()].append(row)

    def write(value: str, target: Path) -> None:
        target.write_bytes("".join([*lines[: header + 1], *rows.get(value, ())]).encode(errors="surrogateescape"))

    return _Table(set(rows), write)


def _find_header(path: Path, lines: list[str], column: str) -> tuple[int, str, int]:
    widest: list[str] = []
    for number, line in enumerate(lines[:_MOST_TITLE_ROWS]):
        readings = {mark: next(_rows(path, [line.lstrip("\ufeff")], 0, mark))[1] for mark in _DELIMITERS}
        delimiter = max(readings, key=lambda mark: len(readings[mark]))
        names = [name.strip() for name in readings[delimiter]]
        if len(names) > 1 and (position := _position(names, column)) is not None:
            return number, delimiter, position
        widest = max(widest, names, key=len)
    raise _no_such_column(path, column, widest)


def _rows(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str], str]]:
    """Each row's line number, cells and text. A quoted cell may span lines."""
    reader, done = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True), start
    try:
        for cells in reader:
            yield done + 1, cells, "".join(lines[done : start + reader.line_num])
            done = start + reader.line_num
    except csv.Error as error:
        raise BadInput(f"{path} is not a CSV file from line {done + 1} on: {error}") from None


def _parquet(path: Path, column: str) -> _Table:
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False})
    try:
        database.read_parquet(str(path)).to_table("whole")
    except duckdb.Error as error:
        raise BadInput(f"{path} is not a Parquet file: {str(error).splitlines()[0]}") from None
    table = database.table("whole")
    if (position := _position(table.columns, column)) is None:
        raise _no_such_column(path, column, table.columns)
    cell = f"coalesce(lower(trim(nfc_normalize(#{position + 1}::varchar))), '')"

    def write(value: str, target: Path) -> None:
        database.sql(f"from whole where {cell} = ?", params=[value]).write_parquet(str(target))

    return _Table({value for (value,) in database.sql(f"select distinct {cell} from whole").fetchall()}, write)


def _position(names: list[str], column: str) -> int | None:
    folded, wanted = [name.casefold() for name in names], column.strip().casefold()
    return names.index(column) if column in names else folded.index(wanted) if wanted in folded else None


def _no_such_column(path: Path, column: str, names: list[str]) -> BadInput:
    hint = suggest(column, names) if len(names) > 1 else "it must be a UTF-8 table with a header"
    return BadInput(f"--split: {path} has no column {column!r}; {hint}")
