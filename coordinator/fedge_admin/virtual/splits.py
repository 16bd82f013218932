"""How a simulation divides one dataset among its agents."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedge.errors import FedgeError
from fedge.seeds import derive_seed

Rows = NDArray[np.intp]
Labels = NDArray[np.generic]

# The agent that holds every agent's data. No folder can have this name.
POOLED = "all/pooled"
# BatchNorm cannot train on fewer.
_FEWEST_ITEMS = 2


@dataclass(frozen=True)
class Split:
    """`folders` gives each agent a sub-folder. `iid`, `dirichlet` and `labels` deal out one dataset's items."""

    kind: str
    agents: int = 0
    # Dirichlet's concentration, or how many labels an agent has.
    value: float = 0
    # If an agent's dataset is one file in its folder, that file's name.
    file: str = ""

    @property
    def deals_items(self) -> bool:
        return self.kind != "folders"

    @property
    def names(self) -> list[str]:
        return [f"agent-{number:0{len(str(self.agents))}}" for number in range(1, self.agents + 1)]

    @staticmethod
    def index_of(name: str) -> int:
        return int(name.removeprefix("agent-")) - 1


class Deal:
    """Each agent's rows. Every item goes to exactly one agent, whose test items have its mix of training labels."""

    def __init__(self, split: Split, seed: int, labels_of: Callable[[str], Labels]) -> None:
        self._split, self._seed, self._labels_of = split, seed, labels_of

    def rows(self, part: str, items: int) -> list[Rows]:
        """`part` is "train" or "test"."""
        agents, random = self._split.agents, self._random(part)
        if part == "train" and items < agents:
            raise FedgeError(f"{items} training items are too few for {agents} agents; lower --agents")
        order = random.permutation(items)
        if self._split.kind == "iid":
            return [np.sort(rows) for rows in np.array_split(order, agents)]
        labels, owners = self._labels_of(part)[order], np.empty(items, np.intp)
        for label in np.unique(labels).tolist():
            rows = order[labels == label]
            edges = np.cumsum(self._shares.get(label, np.ones(agents)))
            # Evenly spaced from a random start, so that rounding favours nobody.
            places = (np.arange(len(rows)) + random.random()) / len(rows) * edges[-1]
            owners[rows] = np.searchsorted(edges, places, side="right").clip(max=agents - 1)
        if part == "train":
            self._leave_nobody_out(owners, order)
        return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=agents))[:-1])

    @cached_property
    def _shares(self) -> Mapping[object, NDArray[np.float64]]:
        """For each label, each agent's share of it."""
        labels, random = np.unique(self._labels_of("train")).tolist(), self._random("shares")
        agents, each = self._split.agents, int(self._split.value)
        if self._split.kind == "dirichlet":
            return {label: random.dirichlet(np.full(agents, self._split.value)) for label in labels}
        if not (fewest := math.ceil(len(labels) / agents)) <= each <= len(labels):
            raise FedgeError(f"with {len(labels)} labels and {agents} agents, labels:K takes {fewest} to {len(labels)}")
        holds = np.zeros((len(labels), agents))
        for agent in range(agents):
            # The labels held least so far, so that every label has a holder.
            holds[np.argsort(holds.sum(1) + random.random(len(labels)))[:each], agent] = 1
        return dict(zip(labels, holds, strict=True))

    def _leave_nobody_out(self, owners: Rows, order: Rows) -> None:
        counts = np.bincount(owners, minlength=self._split.agents)
        fewest = min(_FEWEST_ITEMS, len(owners) // len(counts))
        if self._split.kind == "labels" and not counts.all():
            raise FedgeError("some labels have fewer items than holders; lower --agents, or raise K in labels:K")
        needy = np.repeat(np.arange(len(counts)), (fewest - counts).clip(0)).tolist()
        for row in order if self._split.kind == "dirichlet" else ():
            if not needy:
                return
            if counts[owners[row]] > fewest:
                counts[owners[row]] -= 1
                owners[row] = needy.pop()

    def _random(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._seed, "split", purpose))


def site_folders(root: Path) -> list[str]:
    """The agents of a simulation that gives each a sub-folder."""
    return sorted(path.name for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
