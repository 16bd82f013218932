"""Models that people write, exported and then held to PyTorch on inputs that the export never saw."""

import io
import json
from collections import namedtuple

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fedge.errors import FedgeError
from fedge.onnx_files import external
from fedge.onnx_files.reference import Mismatch, Reference, verify
from fedge.pytorch import onnx_export
from fedge.pytorch.training.examples import describe_input, random_example
from fedge.pytorch.training.nested import call_model, tensors_in
from fedge.serving.onnx_model import OnnxModel

slow = pytest.mark.slow
Pair = namedtuple("Pair", ["mean", "spread"])


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(12, 8)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, ids, mask):
        states = self.layers(self.words(ids) + self.places(torch.arange(ids.shape[1])), src_key_padding_mask=mask == 0)
        return {"first": states[:, 0], "ids": ids * 2}


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, steps, lengths):
        packed, (hidden, cell) = self.lstm(pack_padded_sequence(steps, lengths.cpu(), True, enforce_sorted=False))
        return pad_packed_sequence(packed, True, padding_value=-1)[0], hidden.transpose(0, 1), cell[-1]


def export(model, item):
    """From the shape of a dataset's item, as on a coordinator."""
    file = io.BytesIO()
    onnx_export.export_onnx(model, random_example(describe_input([(item, 0)])), {}, {}, file)
    return onnxruntime.InferenceSession(file.getvalue())


def assert_agrees(session, model, inputs):
    names = [value.name for value in session.get_inputs()]
    tensors = [inputs[name] for name in names] if isinstance(inputs, dict) else tensors_in(inputs)
    answers = session.run(None, {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)})
    for answer, expected in zip(answers, tensors_in(call_model(model.eval(), inputs)), strict=True):
        np.testing.assert_allclose(answer, expected.detach(), atol=1e-5)


def shapes(values):
    return {value.name: value.shape for value in values}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.slow
def test_a_transformer_takes_named_tokens_and_a_mask_of_any_length():
    model, tokens = Encoder(), torch.ones(12, dtype=torch.long)
    session = export(model, {"mask": tokens, "ids": tokens})
    assert shapes(session.get_inputs()) == {"ids": ["batch", "length"], "mask": ["batch", "length"]}
    assert shapes(session.get_outputs()) == {"first": ["batch", 8], "output_ids": ["batch", "length"]}
    for batch, length in [(1, 1), (3, 5), (8, 12)]:
        mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
        assert_agrees(session, model, {"ids": torch.randint(50, (batch, length)), "mask": mask})


def test_an_lstm_takes_packed_sequences():
    model = Packing()
    session = export(model, (torch.ones(10, 4), torch.tensor(7)))
    assert shapes(session.get_inputs()) == {"input_0": ["batch", "length", 4], "input_1": ["batch"]}
    for lengths in ([1], [3, 40, 17], [2, 9]):
        assert_agrees(session, model, (torch.randn(len(lengths), 40, 4), torch.tensor(lengths)))


def with_first_state(x, layer):
    state = x[:, 0, :3].expand(2, -1, -1).contiguous()
    outputs, _ = layer(x.transpose(0, 1), (state, -state) if isinstance(layer, nn.LSTM) else state)
    return outputs.transpose(0, 1)


@slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("options", [{"num_layers": 2}, {"bidirectional": True, "bias": False}])
def test_recurrent_layers_take_any_length(kind, options):
    model = Net(with_first_state, layer=kind(4, 3, **options))
    session = export(model, torch.ones(6, 4))
    assert session.get_outputs()[0].shape[:2] == ["batch", "length"]
    for length in (1, 100):
        assert_agrees(session, model, torch.randn(3, length, 4))


@slow
def test_a_length_that_cannot_be_free_is_fixed_with_the_reason():
    model = Net(lambda x, head: sum(head(x[:, step]) for step in range(x.shape[1])), head=nn.Linear(4, 2))
    session = export(model, torch.ones(6, 4))
    assert session.get_inputs()[0].shape == ["batch", 6, 4]
    assert "a loop" in session.get_modelmeta().custom_metadata_map["fixed_length"]
    assert_agrees(session, model, torch.randn(3, 6, 4))


@slow
def test_a_named_tuple_names_the_outputs_and_bfloat16_becomes_float32():
    model = Net(lambda x, head: Pair(head(x), head(x).exp()), head=nn.Linear(4, 2)).bfloat16()
    session = export(model, torch.ones(4, dtype=torch.bfloat16))
    assert [*shapes(session.get_outputs())] == ["mean", "spread"] and model.layers.head.bias.dtype == torch.bfloat16
    assert_agrees(session, model.float(), torch.randn(3, 4))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        pytest.param(lambda x: x if x.sum() > 0 else -x, "branches or loops on a tensor's values", marks=slow),
        pytest.param(torch.special.i0e, "ONNX has no such operation", marks=slow),
        pytest.param(lambda x: x.view(2, -1), r"float32 \(1, 1, 1, 3\), and it fails at .*test_export.py", marks=slow),
        (lambda x: x.sum().item(), "must return tensors, not float"),
    ],
)
def test_a_refusal_says_why(function, words):
    with pytest.raises(FedgeError, match=words):
        export(Net(function), torch.ones(1, 1, 3))


def test_external_data_follows_the_name_of_its_file_and_keeps_to_its_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_export, "_MAX_INLINE_BYTES", 1000)
    model = nn.Linear(100, 100)
    with (tmp_path / "export").open("wb") as file:
        reference, _ = onnx_export.export_onnx(model, torch.zeros(1, 100), {}, {"classes": json.dumps([])}, file)
    graph, data = external.unpack(tmp_path / "export", tmp_path / "my net.onnx")
    assert sorted(tmp_path.iterdir()) == [graph, data] and graph.stat().st_size < 2000 < 40_000 <= data.stat().st_size
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links" / "current.onnx").symlink_to(graph)
    loaded, reference = OnnxModel(link), Reference.decode(reference.encode())
    assert loaded.metadata == {"classes": "[]"} and verify(loaded.session, [reference]) < 1e-5
    assert_agrees(loaded.session, model, torch.randn(3, 100))
    del loaded
    data.write_bytes(bytes(data.stat().st_size))
    with pytest.raises(Mismatch, match="'output' differs"):
        verify(OnnxModel(link).session, [reference])
