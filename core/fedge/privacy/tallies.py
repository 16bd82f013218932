"""A reply as named numbers that add up across the fleet, and the fleet's reply from their sums.

A name is a JSON list whose first item says what it is about.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from fedge import facts, scores
from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.methods.exchange import Reply
from fedge.privacy.sparse import LARGEST, Number
from fedge.text import count

Entries = Iterator[tuple[tuple[Any, ...], Number]]
Sums = Mapping[str, list[tuple[list[Any], Fraction]]]

# This many of a score's fine bins become one, which keeps AUC within 0.001 and the table small.
_BINS_MERGED = 16


def tally(kind: str, reply: Reply) -> dict[str, Number]:
    own = {"describe": _description, "evaluate": _evaluation}.get(kind)
    numbers: dict[str, Number] = defaultdict(int)
    for name, number in (*_metrics(reply), *(own(reply) if own else ())):
        numbers[json.dumps(name, separators=(",", ":"))] += number
    return numbers


def pooled(kind: str, numbers: Mapping[str, Fraction], agents: tuple[str, ...]) -> Reply:
    """Its payload is that of a "describe". Other kinds' come from elsewhere, or are not needed."""
    sums: Sums = defaultdict(list)
    try:
        for name, number in numbers.items():
            about, *rest = json.loads(name)
            sums[about].append((rest, number))
        weights, unknown = _by_name(sums["n"]), _by_name(sums["not finite"])
        metrics = {name: float(total / weights[name]) for name, total in _by_name(sums["mean"]).items()}
        metrics |= dict.fromkeys(unknown, math.nan) | (_exact_metrics(sums) if kind == "evaluate" else {})
        samples, seconds = (sum(number for _, number in sums[about]) for about in ("samples", "seconds"))
        payload = json.dumps(_pooled_description(sums)).encode() if kind == "describe" else b""
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise FedgeError("an agent's masked statistics make no sense") from None
    return Reply("", int(samples), metrics, float(seconds / len(agents)), Blob.of(payload), summed=agents)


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
