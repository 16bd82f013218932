"""Names, and text that people will read."""

import difflib
import re
from collections.abc import Iterable
from datetime import UTC, datetime

from fedge.errors import BadInput

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,62}")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?(ms|s|min|m|h|d) ?")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise BadInput(
            f"{name[:80]!r} is not a valid name: use up to 63 letters, digits, '.', '_', '@' and '-', "
            "starting with a letter or digit"
        )
    return name


def printable(text: str) -> str:
    """Spell out control characters, so that someone else's text cannot drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """Someone else's text as a part of our line. It can neither start another, nor pad itself onto the next row."""
    return printable(" ".join(text.split()))


def suggest(word: str, choices: Iterable[str]) -> str:
    known = sorted(choices)
    # Such as "lr" for "learning_rate".
    initials = "".join(part[:1] for part in word.lower().split("_")) if "_" in word else None
    if nearest := [each for each in known if each == initials] or difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"the choices are {listing(known, 20)}" if known else "there are none yet"


def listing(items: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    everything = list(items)
    rest = len(everything) - most
    return separator.join(everything[:most]) + (f" and {rest} more" if rest > 0 else "")


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def parse_duration(text: str) -> float:
    """Seconds in "90", "15m", "1h30m" or "7d"."""
    cleaned = text.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", cleaned):
        return float(cleaned)
    if not cleaned or _DURATION_PART.sub("", cleaned):
        raise BadInput(f"{text!r} is not a duration: write it like 30s, 15m, 1h or 7d")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(cleaned))


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def size(number: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if number >= scale:
            return f"{number / scale:.1f} {unit}"
    return f"{number:.0f} B"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
