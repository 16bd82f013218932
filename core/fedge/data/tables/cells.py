"""What one cell means: a number however it is written, a category, or nothing."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"})
# Among words these can be categories.
MISSING_NUMBERS = frozenset({"none", "nil", "missing", "unknown", "-", "--", "\u2013", "\u2014", "."})

_MONEY = "[$€£¥₹]"
_DECORATED = re.compile(rf"([+-]?) ?{_MONEY}? ?([+-]?)([\d.,' ]*\d[.,]?)(e[+-]?\d+)? ?(%|{_MONEY})?(-?)", re.ASCII)
_DIGITS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{group}' ]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\{mark}\d*)?")
    for mark, group in ((".", ","), (",", "."))
}
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'"})


class Ambiguous(ValueError):
    """The cell is one number with a decimal point and another with a decimal comma."""


def fold(cell: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", cell).replace("\0", "").casefold().split())
    return text if text in MISSING else text.removesuffix(".") or text


def number(folded: str, mark: str | None) -> float | None:
    """`mark` is the decimal mark, for a cell that could be read with either."""
    found = _readings(folded)
    if len(set(found.values())) < 2:
        return next(iter(found.values()), None)
    if mark is None and "," in folded:
        raise Ambiguous
    return found[mark or "."]


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell can only be read with."""
    readings = (_readings(fold(cell)) for cell in set(cells) if "," in cell or "." in cell)
    return {mark for found in readings if len(found) == 1 for mark in found}


def spell(value: float) -> str:
    return repr(value + 0.0).removesuffix(".0")


def category_key(cell: str) -> str:
    """What two spellings of one category have in common: 1 and 1.0 are one."""
    folded = fold(cell)
    with suppress(Ambiguous):
        return folded if (value := number(folded, None)) is None else spell(value)
    return folded


def _readings(folded: str) -> dict[str, float]:
    text = folded.translate(_LOOKALIKES).removeprefix("'")
    if text.lstrip("+-") in ("inf", "infinity"):
        return dict.fromkeys(_DIGITS, float("inf"))
    if not (match := _DECORATED.fullmatch(f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text)):
        return {}
    before, after, digits, exponent, unit, last = match.groups("")
    if len(sign := before + after + last) > 1:
        return {}
    found = {}
    for mark, form in _DIGITS.items():
        if form.fullmatch(digits) and digits.count(mark) < 2:
            plain = re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".")
            found[mark] = float(sign + plain + exponent) / (100 if unit == "%" else 1)
    return found
