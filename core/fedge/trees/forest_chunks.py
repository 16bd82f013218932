"""A forest on its way to the sites, in chunks that seldom change.

An agent fetches only the inputs that it lacks. With a chunk for each digit of the number of rounds, in base 4, it gets
each tree a few times in all, and yet every assignment names the whole forest, for a worker that has just started.
"""

from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np

from fedge.blob import Blob
from fedge.tensors.layout import Array
from fedge.trees.forest import Forest, Heading, by_round

# A worker takes only so many files.
_NAMES = [f"trees-{place}" for place in range(9)]


def pack(forest: Forest) -> tuple[dict[str, Blob], dict[str, Any]]:
    """An Ask's inputs and options."""
    ends = [forest.rounds // 4**place * 4**place for place in reversed(range(len(_NAMES)))]
    parts = np.split(forest.nodes, np.searchsorted(forest.nodes["round"], ends[:-1]))
    inputs = {name: Blob.of(part.tobytes()) for name, part in zip(_NAMES, parts, strict=True) if len(part)}
    return inputs, {"forest": _digest(forest.nodes), "first_margins": forest.first_margins.tolist()}


class Margins:
    """Some rows' margins, kept from one request to the next."""

    def __init__(self, heading: Heading, rows: int, first: list[float]) -> None:
        self.values = np.repeat(np.array(first, np.float32)[:, None], rows, axis=1)
        self._node, self._first = heading.node, first
        # Of the nodes that are in the values.
        self._count, self.digest = 0, _digest(np.empty(0))

    def catch_up(
        self, options: Mapping[str, Any], inputs: Mapping[str, BinaryIO], add_round: Callable[[Array], object]
    ) -> bool:
        """`add_round` adds each round that is new. False if the request's forest does not go on from this one."""
        if options["first_margins"] != self._first:
            return False
        if options["forest"] == self.digest:
            return True
        nodes = np.frombuffer(b"".join(read(inputs[name]) for name in _NAMES if name in inputs), self._node)
        if _digest(nodes[: self._count]) != self.digest:
            return False
        # Matches no forest, should adding fail half way.
        self.digest = ""
        for added in by_round(nodes[self._count :]):
            add_round(added)
        self._count, self.digest = len(nodes), options["forest"]
        return True


def read(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def _digest(nodes: Array) -> str:
    return Blob.of(nodes.tobytes()).digest[:32]
