"""Blocks, and groups of inputs that advance together."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from fedge.errors import FedgeError
from fedge.text import suggest


class Block(NamedTuple):
    """`data` covers the indices from `start` to `end`, both included."""

    start: int
    end: int
    data: Any = None


@dataclass(frozen=True, slots=True)
class Step:
    """A range over which every input stays in one block."""

    start: int
    end: int
    # The inputs whose block is not that of the step before, and those whose block ends with this step.
    changed: set[str]
    done: set[str]
    blocks: Mapping[str, Block]

    def __getitem__(self, name: str) -> Any:
        return self.blocks[name].data

    def rows(self, name: str) -> Any:
        """One row of that input's array for each index of the step. A slower input repeats its rows."""
        first, last, data = self.blocks[name]
        if len(data) == last - first + 1:
            return data[self.start - first : self.end - first + 1]
        return data[np.arange(self.start - first, self.end - first + 1) * len(data) // (last - first + 1)]


class Group:
    """Iterates, once, over the steps of its inputs. Where a `sparse` input has no block, there is no step."""

    def __init__(self, inputs: Mapping[str, Iterable[Block]], sparse: Collection[str] = ()) -> None:
        self._sparse = {sparse} if isinstance(sparse, str) else set(sparse)
        if not inputs:
            raise FedgeError("a group needs at least one input")
        for name in self._sparse - inputs.keys():
            raise FedgeError(f"the sparse input {name!r} is not in the group; {suggest(name, inputs)}")
        #: The latest step; None before the first.
        self.step: Step | None = None
        self._is_driven = False
        self._steps = self._walk({name: _in_order(name, blocks) for name, blocks in inputs.items()})

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        if self._is_driven:
            raise FedgeError("fedge advances the main group; task code can read its `step`, and advance the others")
        return next(self._steps)

    def _walk(self, inputs: Mapping[str, Iterator[Block]]) -> Iterator[Step]:
        current: dict[str, Block] = {}
        due, changed, end = set(inputs), set[str](), None
        while True:
            following = {name: next(inputs[name], None) if name in due else current[name] for name in inputs}
            self._check_dense(following, due, end)
            current = {name: block for name, block in following.items() if block is not None}
            if len(current) < len(inputs):
                return
            changed |= due
            start, end = max(b.start for b in current.values()), min(b.end for b in current.values())
            due = {name for name, block in current.items() if block.end == end}
            if start <= end:
                self.step = Step(start, end, changed, set(due), dict(current))
                yield self.step
                changed = set()

    def _check_dense(self, blocks: Mapping[str, Block | None], advanced: set[str], after: int | None) -> None:
        """Inputs that are not sparse end together, and skip only what all of them skip."""
        dense = {name: block for name, block in blocks.items() if name not in self._sparse}
        left = {name: block for name, block in dense.items() if block is not None}
        if left and len(left) < len(dense):
            ended, where = min(dense.keys() - left.keys()), "has no blocks" if after is None else f"ends at {after}"
            raise FedgeError(f"the input {ended!r} {where}, but {min(left)!r} goes on; if it may, declare it sparse")
        if after is None or not left:
            return
        resumes = min(max(block.start, after + 1) for block in left.values())
        for name, block in left.items():
            if block.start > resumes and name in advanced:
                raise FedgeError(
                    f"the input {name!r} has a gap from {resumes} to {block.start - 1}; if it may, declare it sparse"
                )


def _in_order(name: str, blocks: Iterable[Block]) -> Iterator[Block]:
    last = None
    for block in blocks:
        if not isinstance(block, Block):
            raise FedgeError(f"the input {name!r} gave a {type(block).__name__}, not a fedge.streams.Block")
        if block.end < block.start:
            raise FedgeError(f"the input {name!r} has a block that runs backwards, from {block.start} to {block.end}")
        if last is not None and block.start <= last:
            raise FedgeError(
                f"the input {name!r} overlaps itself or goes backwards: a block starts at {block.start}, "
                f"after one that ends at {last}"
            )
        last = block.end
        yield block


class Channels:
    """A task's groups, by name or position. The first is the main one, which only fedge advances."""

    def __init__(self, groups: Mapping[str, Group]) -> None:
        if not groups:
            raise FedgeError("a task needs at least one channel")
        self._groups = dict(groups)
        self.main = self[0]
        self.main._is_driven = True

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, key: str | int) -> Group:
        if isinstance(key, int) and -len(self) <= key < len(self):
            return list(self._groups.values())[key]
        if key not in self._groups:
            raise FedgeError(f"there is no channel {key!r}; {suggest(str(key), self._groups)}")
        return self._groups[str(key)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)


def drive(channels: Channels) -> Iterator[Step]:
    """fedge's side: the steps of the main group."""
    return channels.main._steps
