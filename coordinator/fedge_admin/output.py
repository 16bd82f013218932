"""Results on stdout, for people or as JSON. What devices and other people wrote is never markup or control codes."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fedge.text import one_line, printable


def emit(value: Any, as_json: bool, for_people: Callable[[Any], str]) -> None:
    if text := json.dumps(value) if as_json else printable(for_people(value)):
        print(text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def table(rows: Sequence[Mapping[str, Any]], columns: Iterable[str], if_empty: str = "") -> str:
    """Plain columns, which grep and awk can read too."""
    names = list(columns)
    headings = [cell(name.upper().replace("_", " ")) for name in names]
    lines = [headings, *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligned = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    return "\n".join(aligned) if rows else if_empty


def fields(values: Mapping[str, Any]) -> str:
    width = max(map(len, values))
    return "\n".join(f"{name.replace('_', ' '):<{width}}  {cell(value)}" for name, value in values.items())


def cell(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{key}={cell(item)}" for key, item in value.items()]
    if isinstance(value, list):
        value = ", ".join(map(cell, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value in (None, "") else one_line(str(value))
