"""Models as users have them, through training and export."""

import io

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

from fedge.errors import FedgeError
from fedge.pytorch.onnx_export import export_onnx

MIXED = """
class Job(Adder):
    def model(self):
        model = nn.Module()
        model.norm = nn.BatchNorm1d(2)
        model.brain = nn.Parameter(torch.zeros(20_000, dtype=torch.bfloat16))
        model.half_ = nn.Parameter(torch.full((2,), 60_000, dtype=torch.float16), requires_grad=False)
        model.register_buffer("mask", torch.tensor([True, False]))
        model.embedding, model.head = nn.Embedding(1000, 10), nn.Linear(10, 1000, bias=False)
        model.head.weight = nn.init.zeros_(model.embedding.weight)
        return model

    def train(self, model, data):
        model.norm(torch.tensor([[1.0, 1], [3, 3]]))
        model.brain.data += self.site()["step"]
        model.head.weight.data += 1
        model.mask[1] = self.site()["step"] > 1
        return {}
"""

TOKENS = """
class Job(fedge.Task):
    def model(self):
        return nn.Sequential(nn.Embedding(50, 4), nn.Flatten(), nn.BatchNorm1d(12), nn.Linear(12, 2))

    def dataset(self, path, split):
        return [(torch.randint(50, (3,)), row % 2) for row in range(33)]
"""


def test_dtypes_shapes_and_ties_are_kept(trio, tmp_path):
    for name, step in zip("abc", (1, 2, 3), strict=True):
        trio.site(name, step=step)
    job = trio.finish(trio.submit(MIXED))
    trio.fedge("model", "export", job["id"], "-o", tmp_path / "model.safetensors")
    tensors = load_file(tmp_path / "model.safetensors")
    expected = {
        "norm.num_batches_tracked": torch.tensor(2),
        "norm.running_mean": torch.full((2,), 0.38),
        "brain": torch.full((20_000,), 4, dtype=torch.bfloat16),
        "half_": torch.full((2,), 60_000, dtype=torch.float16),
        "mask": torch.tensor([True, True]),
        "embedding.weight": torch.full((1000, 10), 2.0),
        "head.weight": torch.full((1000, 10), 2.0),
    }
    torch.testing.assert_close({name: tensors[name] for name in expected}, expected)
    # bfloat16 in two bytes, and the tied tensor once.
    assert 80_000 < job["rounds"][1]["bytes_up"] / 3 < 81_000


@pytest.mark.slow
def test_integer_inputs_export_with_a_free_batch_axis(trio, tmp_path):
    job = trio.finish(trio.submit(TOKENS))["id"]
    assert trio.json("model", "export", job, "-o", tmp_path / "model.onnx")["largest_difference"] < 1e-5
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_inputs()[0].shape == ["batch", 3] and list(tmp_path.iterdir()) == [tmp_path / "model.onnx"]
    assert session.run(None, {"input": np.full((7, 3), 49)})[0].shape == (7, 2)


def test_an_export_that_differs_from_pytorch_is_an_error():
    class Sly(torch.nn.Linear):
        def forward(self, x):
            # The same on zeros.
            return super().forward(x * (2 if torch.compiler.is_exporting() else 1))

    with pytest.raises(FedgeError, match="does not match PyTorch"):
        export_onnx(Sly(3, 2), torch.zeros(1, 3), {}, {}, io.BytesIO())
