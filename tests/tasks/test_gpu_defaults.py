"""What makes the image tasks fast on a GPU, as far as a CPU can tell."""

import pytest
import torch
from torch import nn

from fedge.job import parse_job
from fedge.tasks.images.params import Params
from fedge.tasks.vision.inputs import Prepare
from fedge.tasks.vision.networks import backbone
from fedge.tasks.vision.precision import with_default_precision


@pytest.mark.parametrize("task", ["images", "reid"])
@pytest.mark.parametrize(
    ("line", "device", "has_bfloat16", "is_mixed"),
    [
        ("", "cuda", True, True),
        ("", "cuda", False, False),
        ("", "cpu", True, False),
        ("train.mixed_precision = false", "cuda", True, False),
        ("train.mixed_precision = true", "cuda", False, True),
    ],
)
def test_precision_is_mixed_where_that_is_safe_or_asked_for(monkeypatch, task, line, device, has_bfloat16, is_mixed):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    job = parse_job(f"name = 'a'\ntask = '{task}'\ndataset = 'd'\nrounds = 1\n{line}".encode())
    assert with_default_precision(job.train, torch.device(device)).mixed_precision == is_mixed


@pytest.mark.parametrize("augment", [{}, {"pad": 2, "flip": True, "jitter": 0.1, "erase": 0.5}])
def test_every_convolution_of_a_resnet_works_channels_last(augment):
    network = nn.Sequential(Prepare(Params(**augment)), *backbone("resnet18", (64, 64))[0].values())
    inputs = []
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, given: inputs.extend(given))
    network(torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8))
    assert len(inputs) == 20
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in inputs)
