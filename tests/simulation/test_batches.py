"""The fast path for tensors in memory, against a DataLoader."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from fedge.pytorch.training.batches import Batches
from fedge.settings.job import Train


def batches(data, size, steps):
    torch.manual_seed(0)
    return list(Batches(data, Train(batch_size=size), torch.device("cpu"), nn.Linear(1, 1)).shuffled(steps))


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 30), st.sampled_from([1, 4000]))
def test_batches_are_those_made_item_by_item(items, size, steps, width):
    data = TensorDataset(torch.rand(items, width, dtype=torch.float64), torch.arange(items))
    torch.testing.assert_close(
        batches(data, size, steps), batches([data[i] for i in range(items)], size, steps), rtol=0, atol=0
    )


def test_a_model_may_change_its_input_in_place():
    data, shift = TensorDataset(torch.zeros(6, 1), torch.arange(6)), nn.Parameter(torch.ones(1))
    for inputs, _ in batches(data, 2, 3):
        inputs.add_(shift).sum().backward()
    assert shift.grad == 6 and not data.tensors[0].any()
