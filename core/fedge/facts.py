"""What `Task.describe` returns: its form on the wire, and how the fleet's facts are pooled.

Numbers add. Arrays and lists of floats add element by element. Sets, and lists of strings, are united and
sorted. Strings and booleans must agree. Dictionaries are pooled key by key. An `Alike` must have the same names
everywhere.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedge.errors import FedgeError
from fedge.text import listing

__all__ = ["Alike"]

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 16
ADD, UNITE, ALIKE = "$add", "$unite", "$alike"


@dataclass(frozen=True)
class Alike:
    """Named things, such as columns, that every device must have, each of one kind. It pools to `kinds`."""

    noun: str
    # None where this device cannot tell.
    kinds: Mapping[str, str | None]
    # What to do if devices differ.
    advice: str


def encode(value: Any, key: str = "describe()") -> Any:
    """`value` as JSON types, with each list marked by how it pools."""
    if isinstance(value, Alike):
        return {ALIKE: dict(value.kinds), "noun": value.noun, "advice": value.advice}
    if hasattr(value, "tolist"):
        return {ADD: value.tolist()} if value.ndim and not _is_text(value.tolist()) else encode(value.tolist(), key)
    if isinstance(value, Mapping):
        return {_escaped(str(name)): encode(item, f"an entry of {key}") for name, item in value.items()}
    if isinstance(value, set | frozenset | list | tuple):
        items = [item.item() if hasattr(item, "item") else item for item in value]
        if isinstance(value, set | frozenset) or _is_text(items):
            return {UNITE: sorted(set(items))}
        if all(isinstance(item, int) for item in items):
            raise FedgeError(
                f"{key} is a list of whole numbers, which could be labels or counts: "
                "return a set to unite them across devices, or a NumPy array to add them"
            )
        return {ADD: items}
    return value


def decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    for marker in value.keys() & {ADD, UNITE, ALIKE}:
        return value[marker]
    return {name.removeprefix("$"): decode(item) for name, item in value.items()}


def pool(by_agent: Mapping[str, Any], key: str = "describe()", depth: int = 0) -> Any:
    """Pool encoded facts. An agent with nothing to say about a key is left out of it."""
    present = {agent: value for agent, value in sorted(by_agent.items()) if value is not None}
    if not present:
        return None
    if depth > MAX_DEPTH:
        raise FedgeError(f"{key} is nested more than {MAX_DEPTH} deep")
    (first_agent, first), *_ = present.items()
    for agent, value in present.items():
        if _form(value) != _form(first):
            raise FedgeError(f"{key} cannot be pooled: {first_agent} and {agent} differ in its type, length or text")
    values = list(present.values())
    if not isinstance(first, dict):
        return _add(values) if _form(first) == "number" else first
    if UNITE in first:
        return {UNITE: sorted({item for value in values for item in value[UNITE]}, key=_numbers_first)}
    if ALIKE in first:
        return first | {ALIKE: _alike({agent: dict(value[ALIKE]) for agent, value in present.items()}, first)}
    if ADD in first:
        return {ADD: _add([value[ADD] for value in values])}
    return {
        name: pool({agent: value.get(name) for agent, value in present.items()}, f"{key}[{name!r}]", depth + 1)
        for name in dict.fromkeys(name for value in values for name in value)
    }


def _alike(by_agent: Mapping[str, Any], wording: Mapping[str, Any]) -> dict[str, str | None]:
    pooled: dict[str, str | None] = {}
    for name in dict.fromkeys(name for kinds in by_agent.values() for name in kinds):
        agents_by_kind: dict[str, list[str]] = {}
        for agent, kinds in by_agent.items():
            if kind := kinds.get(name, "missing"):
                agents_by_kind.setdefault(f"{kind:.40}", []).append(agent)
        if len(agents_by_kind) > 1 or "missing" in agents_by_kind:
            states = " but ".join(f"{kind} at {listing(agents)}" for kind, agents in list(agents_by_kind.items())[:3])
            raise FedgeError(f"the {wording['noun']:.40} {name[:80]!r} is {states}; {wording['advice']:.200}")
        pooled[name] = next(iter(agents_by_kind), None)
    return pooled


def _escaped(name: str) -> str:
    """A key may come from the data, and must not pass for a marker."""
    return f"${name}" if name.startswith("$") else name


def _is_text(items: list[Any]) -> bool:
    return all(isinstance(item, str) for item in items)


def _numbers_first(item: Any) -> tuple[bool, Any]:
    return isinstance(item, str), item


def _form(value: Any) -> Any:
    """What must be equal in two values for them to be pooled."""
    if isinstance(value, dict):
        return _form(value[ADD]) if ADD in value else (dict, UNITE in value, ALIKE in value)
    if isinstance(value, list):
        return ["number" if isinstance(item, bool) else _form(item) for item in value]
    return (value,) if isinstance(value, str | bool) else "number"


def _add(values: list[Any]) -> Any:
    if isinstance(values[0], list):
        return [_add(list(column)) for column in zip(*values, strict=True)]
    return sum(values) if all(isinstance(value, int) for value in values) else math.fsum(values)
