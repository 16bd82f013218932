"""Example inputs for export, made from shapes and dtypes so that no real sample leaves a device."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from fedge.errors import FedgeError
from fedge.pytorch.training.batches import split_item
from fedge.pytorch.training.nested import map_tensors


def describe_input(data: Any) -> Any:
    """The shapes and dtypes of the first item's input, as JSON types; None if the data has no such form."""
    try:
        item = data[0] if hasattr(data, "__getitem__") and not hasattr(data, "__iter__") else next(iter(data))
        inputs, _ = split_item(default_collate([item]))
    except (TypeError, StopIteration, FedgeError):
        return None
    return _describe(map_tensors(lambda tensor: tensor, inputs))


def random_example(description: Any) -> Any:
    """A batch of two."""
    if not description:
        raise FedgeError("no device reported the shape of its inputs; define Task.example_input")
    if "items" in description:
        return tuple(random_example(item) for item in description["items"])
    if "named" in description:
        return {name: random_example(item) for name, item in description["named"].items()}
    example = torch.zeros((1, *description["shape"]), dtype=getattr(torch, description["dtype"]))
    # One whole number for each item is often its length, which is never zero.
    if example.ndim == 1 and not example.is_floating_point():
        return example.new_ones(2)
    return random_like(example, 2, torch.Generator().manual_seed(0), integers_below=2)


def random_like(example: Tensor, batch: int, generator: torch.Generator, integers_below: int) -> Tensor:
    shape = (batch, *example.shape[1:])
    if example.is_floating_point():
        # A batch of one stays in [0, 1), so that a model that takes logarithms is compared on real numbers too.
        return (torch.rand if batch == 1 else torch.randn)(shape, generator=generator).to(example.dtype)
    below = {torch.bool: 2, torch.uint8: 256}.get(example.dtype, integers_below)
    values = torch.randint(below, shape, generator=generator)
    if below == 2 and len(shape) == 2 and shape[1] > 1:
        # If this is a mask, no row is all padding, whichever value marks that.
        values[:, 0], values[:, -1] = 1, 0
    return values.to(example.dtype)


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {"shape": list(value.shape[1:]), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, dict):
        return {"named": {name: _describe(item) for name, item in value.items()}}
    return {"items": [_describe(item) for item in value]} if isinstance(value, tuple) else None
