"""Reads a device's tables. Errors name the file, line and column, and never quote a cell."""

import csv
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from fedge.data.tables import cells
from fedge.data.tables.columns import BadCell, Column, ColumnBuilder
from fedge.data.tables.params import MAX_COLUMNS, Params, column_key
from fedge.data.tables.text_format import MAX_TITLE_ROWS, TextFormat, filled, find_format, split_rows
from fedge.errors import FedgeError
from fedge.tensors.layout import Array

_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".parquet", ".pq")
_CELLS_AT_A_TIME = 2**15
_PARQUET_CELLS_AT_A_TIME = 2**19
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Table:
    file: str
    # By `column_key`, in the file's order.
    columns: dict[str, Column]
    # Those of `[params] ignore` that the file has.
    ignored: set[str]
    # Each row's line, if the file is text.
    lines: Array | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())).values)

    def take(self, rows: Array) -> "Table":
        columns = {key: column.take(rows) for key, column in self.columns.items()}
        return replace(self, columns=columns, lines=None if self.lines is None else self.lines[rows])


def read_split(path: Path, split: str, params: Params) -> Table | None:
    """The "train" or "test" rows of a dataset; None if it has no test rows."""
    train, test = find_files(path)
    if test or not params.holdout:
        file = train if split == "train" else test
        return read_table(file, params) if file else None
    table = read_table(train, params)
    # Even over a sorted or periodic file, and no row changes sides when more are appended.
    held_out = np.arange(1, len(table) + 1) * _GOLDEN_RATIO % 1 < params.holdout
    return table.take(held_out == (split == "test"))


def read_table(path: Path, params: Params) -> Table:
    with path.open("rb") as file:
        magic = file.read(4)
    try:
        if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise FedgeError("it is a workbook or an archive; save it as CSV or Parquet")
        names, columns, lines = (*_parquet(path, params), None) if magic == b"PAR1" else _text(path, params)
    except UnicodeDecodeError:
        raise FedgeError(f"{path.name} is not UTF-8 text; save it as UTF-8") from None
    except FedgeError as error:
        raise FedgeError(f"{path.name}: {error}") from None
    ignored = set(map(column_key, names)) & set(map(column_key, params.ignore))
    return Table(path.name, {column_key(column.name): column for column in columns}, ignored, lines)


def find_files(path: Path) -> tuple[Path, Path | None]:
    if not path.is_dir():
        return path, None
    files = [file for file in sorted(path.glob("[!.~]*")) if file.suffix.lower() in _SUFFIXES and file.is_file()]
    train, test = ([file for file in files if file.stem.lower() == split] for split in ("train", "test"))
    train = train or [file for file in files if file not in test]
    if len(train) != 1 or len(test) > 1:
        raise FedgeError(
            f"the dataset's folder has {len(train)} tables to train on and {len(test)} to test on; "
            "it needs one train.csv (or .tsv, .parquet) and at most one test.csv, or the dataset can be one file"
        )
    return train[0], next(iter(test), None)


def _used(names: Sequence[str], params: Params) -> dict[int, str]:
    """The columns to read, by position."""
    if len(names) > MAX_COLUMNS:
        raise FedgeError(f"it has {len(names)} columns, and the limit is {MAX_COLUMNS}")
    keys = Counter(map(column_key, names))
    for name in params.named_columns:
        if column_key(name) not in keys:
            raise FedgeError(f"it has no column {name!r}")
    used = {position: name for position, name in enumerate(names) if params.uses(column_key(name))}
    for name in used.values():
        if keys[column_key(name)] > 1:
            raise FedgeError(f"two columns are named {name!r}; rename one, or add it to [params] ignore")
    return used


def _text(path: Path, params: Params) -> tuple[list[str], list[Column], Array]:
    lines = array("Q")
    with path.open(encoding="utf-8-sig", newline="") as file:
        if not any(map(str.strip, first_lines := list(islice(file, 4 * MAX_TITLE_ROWS)))):
            raise FedgeError("it is empty")
        text_format = find_format(first_lines, params)
        used = _used(text_format.names, params)
        file.seek(0)
        rows, size = _rows(file, text_format, params, lines), max(_CELLS_AT_A_TIME // len(text_format.names), 200)
        stretch = list(zip(*islice(rows, size), strict=True))
        builders = _builders(used, stretch, params)
        try:
            while stretch:
                for position, builder in builders.items():
                    builder.add(stretch[position])
                stretch = list(zip(*islice(rows, size), strict=True))
            return text_format.names, [builder.finish() for builder in builders.values()], np.asarray(lines)
        except BadCell as error:
            raise FedgeError(f"line {lines[error.row]}: {error}") from None


def _rows(file: TextIO, text_format: TextFormat, params: Params, lines: "array[int]") -> Iterator[list[str]]:
    """Rows of data, all of one width. Their line numbers are added to `lines`."""
    reader, names, width = split_rows(file, text_format.delimiter), text_format.names, len(text_format.names)
    label_is_first, end = column_key(names[0]) == params.label_key, 0
    # A file to predict from may have one column.
    second = min(1, width - 1)
    try:
        for _ in islice(reader, text_format.skipped):
            end = reader.line_num
        for row in reader:
            start, end = end + 1, reader.line_num
            if end > start and any(cell.count(text_format.delimiter) >= width - 1 for cell in row if "\n" in cell):
                raise FedgeError(f"line {start} opens a quote that swallows the rows below it")
            if len(row) != width or not row[second].strip():
                # Blank rows, and notes such as a footer.
                if not filled(row[second:]) and not (len(row) == width and label_is_first and row[0].strip()):
                    continue
                if filled(row[width:]) or filled(names[len(row) :]):
                    raise FedgeError(f"line {start} has {len(row)} cells, and the table has {width} columns")
                row = (row + [""] * width)[:width]
            # Files that were joined repeat their header.
            if row[second].strip() != names[second] or [cell.strip("\ufeff ") for cell in row] != names:
                lines.append(start)
                yield row
    except csv.Error:
        raise FedgeError(f"line {end + 1} has a quote that never closes, or a cell over 128 KiB") from None


def _builders(used: dict[int, str], sample: Sequence[Sequence[str]], params: Params) -> dict[int, ColumnBuilder]:
    """Each takes the decimal mark that its own cells show, else the rest of the file's, else the job's."""
    marks = {position: cells.decimal_marks(sample[position][:200] if sample else ()) for position in used}
    in_file, builders = set().union(*marks.values()), {}
    for position, name in used.items():
        mark = next((min(found) for found in (marks[position], in_file) if len(found) == 1), params.decimal)
        builders[position] = ColumnBuilder(name, params, mark)
    return builders


def _parquet(path: Path, params: Params) -> tuple[list[str], list[Column]]:
    import duckdb

    columns = []
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
            # DuckDB takes a path for a pattern.
            pattern = "".join(f"[{letter}]" if letter in "*?[" else letter for letter in str(path))
            table = database.read_parquet(pattern, hive_partitioning=False)
            names = params.names_by_position(len(table.columns)) if isinstance(params.label, int) else table.columns
            # pandas saves its row numbers under such a name.
            used = list(_used([n * (not n.startswith("__index_level_")) for n in names], params).items())
            is_numeric = [kind.id.endswith(("int", "integer", "float", "double", "decimal")) for kind in table.types]
            # A query takes time for each column of the file, so that one for each would be quadratic.
            step = max(1, _PARQUET_CELLS_AT_A_TIME // max(len(table), 1))
            for some in (dict(used[start : start + step]) for start in range(0, len(used), step)):
                casts = (f"#{at + 1}::" + ("double, 'nan'" if is_numeric[at] else "varchar, ''") for at in some)
                fetched = table.project(", ".join(f"coalesce({cast})" for cast in casts)).fetchnumpy().values()
                for (position, name), values in zip(some.items(), fetched, strict=True):
                    if is_numeric[position]:
                        builder = ColumnBuilder(name, params, None)
                        builder.add_numbers(np.asarray(values))
                    else:
                        (builder,) = _builders({0: name}, [words := values.tolist()], params).values()
                        builder.add(words)
                    columns.append(builder.finish())
    except duckdb.Error:
        raise FedgeError("it is not a whole Parquet file; write it again") from None
    except BadCell as error:
        raise FedgeError(f"row {error.row + 1}: {error}") from None
    return names, columns
