"""Replies as named numbers that add up across the fleet, and the fleet's reply from their sums.

A name is a JSON list whose first item says what it is about.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from fedge import facts, scores
from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.reply import Reply
from fedge.exchange.want import Check, Want
from fedge.text import count

Number = int | float | Fraction
Entries = Iterator[tuple[tuple[Any, ...], Number]]
Sums = Mapping[str, list[tuple[list[Any], Fraction]]]

# Each number is below 2 to this power.
WHOLE_BITS = 150
LARGEST = 2.0**WHOLE_BITS
# This many of a score's fine bins become one, which keeps AUC within 0.001 and the table small.
_BINS_MERGED = 16


@dataclass(frozen=True, kw_only=True)
class NamedSums(Want):
    """Samples, seconds and metrics, which every reply has. A subclass adds what is in the payload."""

    @classmethod
    def contribute(cls, reply: Reply) -> dict[str, Number]:
        numbers: dict[str, Number] = defaultdict(int)
        for name, number in (*_metrics(reply), *cls._entries(reply)):
            numbers[json.dumps(name, separators=(",", ":"))] += number
        return numbers

    @classmethod
    def finish(cls, numbers: Mapping[str, Fraction], agents: tuple[str, ...]) -> Reply:
        sums: Sums = defaultdict(list)
        try:
            for name, number in numbers.items():
                about, *rest = json.loads(name)
                sums[about].append((rest, number))
            weights, unknown = _by_name(sums["n"]), _by_name(sums["not finite"])
            metrics = {name: float(total / weights[name]) for name, total in _by_name(sums["mean"]).items()}
            metrics |= dict.fromkeys(unknown, math.nan)
            samples, seconds = (sum(number for _, number in sums[about]) for about in ("samples", "seconds"))
            pooled = Reply("", int(samples), metrics, float(seconds / len(agents)), Blob.of(b""), summed=agents)
            return cls._completed(pooled, sums)
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
            raise FedgeError("an agent's masked statistics make no sense") from None

    @staticmethod
    def has_a_part(reply: Reply) -> bool:
        return bool(reply.samples)

    @staticmethod
    def _entries(reply: Reply) -> Entries:
        yield from ()

    @staticmethod
    def _completed(pooled: Reply, sums: Sums) -> Reply:
        return pooled


def _check_scores(reply: Reply) -> Reply:
    scores.decode(reply.payload.read())
    return reply


@dataclass(frozen=True, kw_only=True)
class Scores(NamedSums):
    """The statistics of an evaluation."""

    most_bytes: int = scores.MAX_BYTES
    check: Check = _check_scores

    noun = "evaluations"
    is_optional = True

    @staticmethod
    def _entries(reply: Reply) -> Entries:
        return _evaluation(reply)

    @staticmethod
    def _completed(pooled: Reply, sums: Sums) -> Reply:
        return replace(pooled, metrics={**pooled.metrics, **_exact_metrics(sums)})


def _check_description(reply: Reply) -> Reply:
    try:
        description = json.loads(reply.payload.read())
        _ = description["input"], facts.pool({reply.agent: description["facts"]})
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise FedgeError("what its describe() returned cannot be pooled") from None
    return reply


@dataclass(frozen=True, kw_only=True)
class Descriptions(NamedSums):
    """JSON, with a site's "facts" and the shape of its "input"."""

    most_bytes: int = facts.MAX_BYTES
    check: Check = _check_description

    noun = "descriptions"

    @staticmethod
    def has_a_part(reply: Reply) -> bool:
        return True

    @staticmethod
    def _entries(reply: Reply) -> Entries:
        return _description(reply)

    @staticmethod
    def _completed(pooled: Reply, sums: Sums) -> Reply:
        return replace(pooled, payload=Blob.of(json.dumps(_pooled_description(sums)).encode()))


def _metrics(reply: Reply) -> Entries:
    yield ("samples",), reply.samples
    yield ("seconds",), reply.seconds
    for name, value in reply.metrics.items() if reply.samples else ():
        is_finite = abs(value * reply.samples) < LARGEST
        yield ("n", name), reply.samples
        yield (("mean", name), Fraction(value) * reply.samples) if is_finite else (("not finite", name), 1)


def _evaluation(reply: Reply) -> Entries:
    statistics = scores.decode(reply.payload.read())
    if not (statistics and all(abs(value) < LARGEST for table in statistics.values() for value in table.values())):
        yield ("unscored",), 1
        return
    yield from ((("changed", name), 1) for name in scores.changed(statistics, reply.metrics))
    for name, table in statistics.items():
        merged = _BINS_MERGED if name in ("positives", "negatives") else 1
        yield from ((("s", name, key // merged), value) for key, value in table.items())


def _exact_metrics(sums: Sums) -> dict[str, float]:
    statistics: scores.Statistics = defaultdict(dict)
    for (name, key), value in () if sums["unscored"] else sums["s"]:
        statistics[name][key] = float(value)
    exact, changed = scores.metrics(statistics), _by_name(sums["changed"])
    return {name: math.nan if value is None else value for name, value in exact.items() if name not in changed}


def _by_name(entries: list[tuple[list[Any], Fraction]]) -> dict[str, Fraction]:
    return {name: number for (name,), number in entries}


def _description(reply: Reply) -> Entries:
    description = json.loads(reply.payload.read())
    if description["input"]:
        yield ("input", description["input"]), 1
    yield from _facts(description["facts"], ())


def _facts(value: Any, path: tuple[str, ...]) -> Entries:
    """Numbers are summed here. All else is only counted, and then pooled as usual."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        yield ("number", path, isinstance(value, int)), value
    elif not isinstance(value, dict) or facts.ALIKE in value or value in ({}, {facts.UNITE: []}):
        yield ("is", path, value), 1
    elif facts.UNITE in value:
        yield from ((("is", path, {facts.UNITE: [item]}), 1) for item in value[facts.UNITE])
    elif facts.ADD in value:
        array = np.array(value[facts.ADD], object)
        for index, item in enumerate(array.flat):
            yield ("array", path, array.shape, index, isinstance(item, int)), item
    else:
        for name, item in value.items():
            yield from _facts(item, (*path, name))


def _pooled_description(sums: Sums) -> dict[str, Any]:
    variants: dict[tuple[str, ...], dict[str, Any]] = defaultdict(dict)
    for (path, value), sites in sorted(sums["is"], key=lambda entry: -entry[1]):
        found = variants[tuple(path)]
        found[f"group {len(found) + 1} ({count(int(sites), 'site')})"] = value
    for (path, is_whole), total in sums["number"]:
        variants[tuple(path)][f"the sites with {'whole ' * is_whole}numbers"] = _number(total, is_whole)
    arrays: dict[tuple[Any, ...], Any] = {}
    for (path, shape, index, is_whole), total in sums["array"]:
        if (key := (tuple(path), tuple(shape))) not in arrays:
            arrays[key] = np.zeros(min(math.prod(shape), len(sums["array"])), object)
        arrays[key][index] += _number(total, is_whole)
    for (path, shape), array in arrays.items():
        variants[path][f"the sites with shape {shape}"] = {facts.ADD: array.reshape(shape).tolist()}
    root: dict[str, Any] = {}
    for path, found in sorted(variants.items()):
        label, parent = "describe()" + "".join(f"[{name!r}]" for name in path), root
        *above, last = ("facts", *path)
        for name in above:
            parent[name] = parent.get(name) or {}
            parent = parent[name]
        parent[last] = facts.pool(found, label)
    shapes = max(sums["input"], key=lambda entry: entry[1], default=([None], 0))
    return {"facts": root.get("facts"), "input": shapes[0][0]}


def _number(total: Fraction, is_whole: bool) -> int | float:
    return int(total) if is_whole else float(total)
