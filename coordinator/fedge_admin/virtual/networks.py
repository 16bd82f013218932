"""A simulation's worker, which takes the part of a different agent for each request."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from fedge.errors import FedgeError
from fedge.pytorch.runner import TaskRunner
from fedge.pytorch.site import Site
from fedge.pytorch.task import Task
from fedge.worker.steps import reading
from fedge.worker_messages import Files, Report, Request, Setup
from fedge_admin.virtual.splits import POOLED, Deal, Labels, Rows, Split, site_folders

# The agents whose data a worker keeps loaded. Others read theirs again when their turn comes.
_WARM_SITES = 16


class VirtualSite(Site):
    def __init__(self, agent: str, path: Path, read: Callable[[str], Any]) -> None:
        super().__init__(agent, path)
        self._read = read
        # The task's attributes as they were after it last read this site's data.
        self.attributes: dict[str, Any] = {}

    def dataset(self, task: Task, split: str) -> Any:
        return self._read(split)

    def describe(self, task: Task) -> Any:
        return self._read("facts")


class VirtualRunner(TaskRunner):
    def __init__(self, setup: Setup, progress: Callable[[int, int], None]) -> None:
        super().__init__(setup, progress)
        assert setup.split and setup.dataset
        self._split, self._root = Split(**setup.split), Path(setup.dataset).resolve()
        self._site_of = lru_cache(_WARM_SITES)(self._new_site)
        # The whole dataset and its rows, if its items are dealt out, and the pooled facts that it was read under.
        self._whole: dict[str, Any] = {}
        self._rows: dict[str, list[Rows]] = {}
        self._whole_under: Any = None
        self._set_by_reading: set[str] = set()

    def run(self, request: Request, inputs: Files, outputs: Files) -> Report:
        self.site = site = self._site_of(request.agent)
        # What dataset() leaves on the task, such as class weights, belongs to the agent that it ran for.
        vars(self._task).update({name: site.attributes[name] for name in self._set_by_reading & site.attributes.keys()})
        return super().run(request, inputs, outputs)

    def _new_site(self, agent: str) -> VirtualSite:
        if self._split.deals_items:
            return VirtualSite(agent, self._root, partial(self._read_share, agent))
        if agent == POOLED:
            return VirtualSite(agent, self._root, self._read_pooled)
        return VirtualSite(agent, self._root / agent / self._split.file, partial(self._read_own, agent))

    @reading()
    def _read(self, path: Path, part: str) -> Any:
        """`part` is "facts", "train" or "test"."""
        return self._task.describe(path) if part == "facts" else self._task.dataset(path, part)

    def _read_own(self, agent: str, part: str) -> Any:
        before = dict(vars(self._task))
        data = self._read(self._root / agent / self._split.file, part)
        after = dict(vars(self._task))
        self._set_by_reading.update(name for name in after if name not in before or after[name] is not before[name])
        assert isinstance(self.site, VirtualSite)
        self.site.attributes = after
        return data

    def _read_pooled(self, part: str) -> Any:
        if part == "facts":
            return self._read_own(site_folders(self._root)[0], part)
        parts = []
        for name in site_folders(self._root):
            # As that agent reads it, so that a random hold-out is the same one.
            self._seed("data", name)
            parts.append(self._read(self._root / name / self._split.file, part))
        return _joined([_indexable(data) for data in parts if data is not None])

    def _read_share(self, agent: str, part: str) -> Any:
        whole = self._read_whole(part)
        if part == "facts" or whole is None or agent == POOLED:
            return whole
        if part not in self._rows:
            self._rows[part] = self._deal.rows(part, len(_indexable(whole)))
        return _taken(whole, self._rows[part][self._split.index_of(agent)])

    def _read_whole(self, part: str) -> Any:
        if self._whole_under is not self._task.schema:
            self._whole, self._rows, self._whole_under = {}, {}, self._task.schema
            vars(self).pop("_deal", None)
        if part not in self._whole:
            # Every worker must read the same items, whichever agent it serves first.
            self._seed("data", "")
            self._whole[part] = self._read(self._root, part)
        return self._whole[part]

    @cached_property
    def _deal(self) -> Deal:
        return Deal(self._split, self._job.seed, lru_cache(lambda part: _labels(self._read_whole(part), part)))


def _indexable(data: Any) -> Any:
    if isinstance(data, DataLoader | IterableDataset) or not hasattr(data, "__getitem__"):
        raise FedgeError(
            f"Task.dataset returned a {type(data).__name__}, whose items cannot be picked by number; "
            "return a Dataset, or simulate with --split folders"
        )
    return data


def _taken(data: Any, rows: Rows) -> Any:
    """In the same type where that is possible, since a task's own `train` may count on it."""
    if type(data) is TensorDataset:
        return TensorDataset(*(column.index_select(0, torch.from_numpy(rows)) for column in data.tensors))
    if isinstance(data, torch.Tensor | np.ndarray):
        return data[rows]
    return [data[row] for row in rows] if isinstance(data, list | tuple | range) else Subset(data, rows.tolist())


def _joined(parts: Sequence[Any]) -> Any:
    if parts and all(type(data) is TensorDataset for data in parts):
        return TensorDataset(*map(torch.cat, zip(*(data.tensors for data in parts), strict=True)))
    return ConcatDataset(parts) if parts else None


def _labels(data: Any, part: str) -> Labels:
    try:
        items = data.tensors[-1] if type(data) is TensorDataset else [data[row][-1] for row in range(len(data))]
        labels: Labels = np.asarray(items).reshape(len(data))
        if labels.dtype.kind == "U" or np.all(labels == labels.astype(np.int64)):
            return labels
    except (TypeError, ValueError, KeyError):
        pass
    if part == "test":
        # Such as queries for retrieval. A label that training does not know is dealt out evenly.
        return np.full(len(data), "")
    raise FedgeError("to split by label, each item must end in one whole number, its class; try --split iid")
