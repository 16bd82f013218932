"""Made-up batches in the form of a model's example input, and which of their axes may have any length."""

from collections import defaultdict
from collections.abc import Collection
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from fedge.pytorch.training.examples import random_like
from fedge.pytorch.training.nested import call_model, map_tensors, tensors_in
from fedge.worker.steps import step

# Which of the example's tensors, and which of its axes.
Axis = tuple[int, int]
# Images keep the size that they were trained at.
_MOST_SEQUENCE_AXES = 3


class TrialInputs:
    def __init__(self, model: nn.Module, example: Any) -> None:
        self._model, self._example, self._generator = model, example, torch.Generator().manual_seed(0)
        self._tensors = tensors_in(example)
        self._takes_doubles = any(parameter.dtype == torch.float64 for parameter in model.parameters())
        tables = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
        self._smallest_table = min(tables, default=2)

    def batch(self, size: int, free: Collection[Axis] = (), stretch: float = 1) -> Any:
        """With each of the `free` axes that many times as long as the example's."""
        shapes = [[size, *tensor.shape[1:]] for tensor in self._tensors]
        for number, axis in free:
            shapes[number][axis] = max(round(shapes[number][axis] * stretch), 1)
        shortest, numbers = min((shapes[number][axis] for number, axis in free), default=None), count()
        return map_tensors(lambda tensor: self._like(tensor, shapes[next(numbers)], shortest), self._example)

    def runs(self, inputs: Any) -> bool:
        step()
        try:
            with torch.no_grad():
                call_model(self._model, inputs)
        except Exception:
            return False
        return True

    def free_lengths(self) -> list[Axis]:
        """Of each tensor, the first axis that the model can take at half its length.

        Tokens and their mask must shrink together.
        """
        alike: dict[tuple[int, int], list[Axis]] = defaultdict(list)
        for number, tensor in enumerate(self._tensors):
            for axis in range(1, tensor.ndim if tensor.ndim <= _MOST_SEQUENCE_AXES else 0):
                if tensor.shape[axis] > 1:
                    alike[axis, tensor.shape[axis]].append((number, axis))
        free: list[Axis] = []
        for together in alike.values():
            for axes in [together, *([axis] for axis in together if len(together) > 1)]:
                # An axis of one would pass by broadcasting alone.
                stretch = 0.5 if self._tensors[axes[0][0]].shape[axes[0][1]] > 2 else 2
                if dict(axes).keys().isdisjoint(dict(free)) and self.runs(self.batch(2, axes, stretch)):
                    free += axes
        return free

    def _like(self, tensor: Tensor, shape: list[int], shortest: int | None) -> Tensor:
        dtype = torch.float32 if tensor.dtype == torch.float64 and not self._takes_doubles else tensor.dtype
        form = torch.empty((0, *shape[1:]), dtype=dtype)
        if not tensor.ndim or tensor.is_floating_point():
            return random_like(form, shape[0], self._generator, 0) if tensor.ndim else tensor.to(dtype)
        if len(self._tensors) == 1:
            return random_like(form, shape[0], self._generator, max(int(tensor.max()) + 1, self._smallest_table))
        # Of several integer inputs some are masks, segment numbers or lengths, so they keep to the example's range.
        made = random_like(form, shape[0], self._generator, max(int(tensor.max()) + 1, 2))
        if tensor.ndim > 1:
            return made
        # pack_padded_sequence wants the longest first.
        return made.long().clamp(int(tensor.min()), shortest).sort(descending=True).values.to(dtype)
