"""Batches on the training device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fedge.errors import FedgeError
from fedge.pytorch.training.nested import map_tensors, tensors_in
from fedge.settings.job import Train

# Tensors in memory move to the GPU whole if they take less than this share of what is free there.
_GPU_SHARE = 0.25
_GATHERED_BYTES = 256 * 1024


@dataclass(frozen=True)
class Batches:
    data: Any
    settings: Train
    device: torch.device
    model: nn.Module

    @property
    def per_epoch(self) -> int:
        return len(self._sizes())

    def shuffled(self, steps: int) -> Iterator[tuple[Any, Any]]:
        """`steps` batches, shuffled anew for each pass over the data."""
        return self._take(steps, shuffle=True)

    def in_order(self) -> Iterator[tuple[Any, Any]]:
        return self._take(self.per_epoch, shuffle=False)

    def _sizes(self) -> list[int]:
        full, rest = divmod(len(self.data), self.settings.batch_size)
        sizes = [self.settings.batch_size] * full
        # BatchNorm cannot train on one item, so a last batch of one joins the batch before it.
        return [*sizes[:-1], sizes[-1] + 1] if rest == 1 and full else sizes + [rest] * bool(rest)

    def _take(self, steps: int, shuffle: bool) -> Iterator[tuple[Any, Any]]:
        return map(split_item, islice(self._source(steps, shuffle), steps))

    def _source(self, steps: int, shuffle: bool) -> Iterator[Any]:
        if isinstance(self.data, DataLoader):
            raise FedgeError("dataset() returned a DataLoader; return its Dataset, or define train and evaluate")
        epochs, sizes = math.ceil(steps / self.per_epoch), self._sizes()
        loading: dict[str, Any] = {"num_workers": self.settings.loader_workers, "pin_memory": self._on_gpu}
        place = partial(map_tensors, self._place)
        if isinstance(self.data, IterableDataset):
            loader = DataLoader(self.data, self.settings.batch_size, **loading)
            return map(place, chain.from_iterable(loader for _ in range(epochs)))
        # The order has a generator of its own, so that it is the same however the batches are then made.
        generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        items = len(self.data)
        orders = (torch.randperm(items, generator=generator) if shuffle else torch.arange(items) for _ in count())
        if in_memory := self._in_memory():
            columns, rows = in_memory
            return chain.from_iterable(self._gather(columns, rows[order], sizes) for order in orders)
        sampler = islice((batch.tolist() for order in orders for batch in order.split(sizes)), steps)
        return map(place, DataLoader(self.data, batch_sampler=sampler, **loading))

    def _gather(self, columns: list[Tensor], rows: Tensor, sizes: list[int]) -> Iterator[tuple[Tensor, ...]]:
        """Several small batches at a time, since each call into torch costs more than copying one."""
        row_bytes = sum(column.nbytes for column in columns) / len(columns[0])
        together = math.ceil(_GATHERED_BYTES / (1 + row_bytes * sizes[0]))
        groups = [sizes[start : start + together] for start in range(0, len(sizes), together)]
        for group, chosen in zip(groups, rows.to(columns[0].device).split(list(map(sum, groups))), strict=True):
            gathered = (self._place(self._pinned(column.index_select(0, chosen))) for column in columns)
            # Detached, so that a model may change its input in place, which torch forbids for split()'s own parts.
            yield from zip(*(map(Tensor.detach, column.split(group)) for column in gathered), strict=True)

    def _place(self, tensor: Tensor) -> Tensor:
        # NumPy's default is float64 and torch's is float32.
        dtype = torch.float32 if tensor.dtype == torch.float64 and not self._takes_doubles else None
        return tensor.to(self.device, dtype, non_blocking=True)

    @cached_property
    def _takes_doubles(self) -> bool:
        return any(parameter.dtype == torch.float64 for parameter in self.model.parameters())

    def _in_memory(self) -> tuple[list[Tensor], Tensor] | None:
        """Columns and row numbers, if a batch can be one indexing operation rather than a call for each item."""
        data, rows = self.data, torch.arange(len(self.data))
        while type(data) is Subset:
            rows, data = torch.as_tensor(data.indices)[rows], data.dataset
        if type(data) is not TensorDataset:
            return None
        columns, rows = list(data.tensors), rows.long() % len(data)
        nbytes = sum(column.nbytes for column in columns) * len(rows) / len(data)
        if self._on_gpu and nbytes < _GPU_SHARE * torch.cuda.mem_get_info(self.device)[0]:
            chosen = columns if data is self.data else [column[rows] for column in columns]
            return [column.to(self.device) for column in chosen], torch.arange(len(rows))
        return columns, rows

    def _pinned(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if self._on_gpu and not tensor.is_cuda else tensor

    @property
    def _on_gpu(self) -> bool:
        return self.device.type == "cuda"


def split_item(item: Any) -> tuple[Any, Any]:
    """(input, target). With more than two parts, all but the last are the model's inputs."""
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise FedgeError(
            "the dataset's items must be (input, target) pairs, unless the task defines train and evaluate"
        )
    return (item[0], item[1]) if len(item) == 2 else (tuple(item[:-1]), item[-1])


def batch_size(inputs: Any, target: Any) -> int:
    return (target if isinstance(target, Tensor) else tensors_in((inputs, target))[0]).shape[0]
