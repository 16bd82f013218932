"""int8 is smaller and right, or it is not written."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from fedge.errors import BadInput, FedgeError
from fedge.onnx_files.quantise import quantise, quantise_dynamically, quantise_weights
from fedge.onnx_files.rounding import round_kernels
from fedge.serving import int8

CNN = """g (float[batch, 8, 8, 8] x) => (float[batch, 10] y) {
    a = Conv(x, kernels) \n b = Relu(a) \n c = Flatten(b) \n y = MatMul(c, head) }"""


def write_model(path, graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    onnx.helper.set_model_props(model, {"fedge.name": "net"})
    onnx.save(model, path)
    return path


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def outputs(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, {"x": inputs})[0]


@pytest.fixture
def cnn(tmp_path):
    return write_model(tmp_path / "float.onnx", CNN, kernels=normal(32, 8, 3, 3), head=normal(32 * 36, 10))


@given(st.integers(0, 1000), st.sampled_from([1, 3, 7]))
def test_rounding_keeps_every_weight_within_a_step_and_every_kernel_within_a_half(seed, side):
    exact = np.random.default_rng(seed).uniform(-127, 127, (4, 6, side, side))
    error = round_kernels(exact) - exact
    assert np.all(round_kernels(exact) % 1 == 0) and np.abs(error).max() < 1
    assert np.abs(error.sum((2, 3) if side > 1 else (1, 2, 3))).max() <= 0.5 + 1e-9


@pytest.mark.parametrize(
    ("way", "make"),
    [
        ("static", lambda source, target: quantise(source, target, ({"x": normal(n, 8, 8, 8)} for n in (30, 31)))),
        ("dynamic", quantise_dynamically),
        ("weights", quantise_weights),
    ],
)
def test_each_way_is_a_valid_smaller_file_with_much_the_same_outputs(cnn, way, make, capfd):
    make(cnn, target := cnn.with_name("int8.onnx"))
    onnx.checker.check_model(model := onnx.load(target), full_check=True)
    assert {entry.key: entry.value for entry in model.metadata_props}.items() >= {
        ("fedge.name", "net"),
        ("fedge.int8", way),
    }
    expected, actual = (outputs(path, normal(20, 8, 8, 8)) for path in (cnn, target))
    assert 0 < np.std(actual - expected) < 0.05 * np.std(expected) and cnn.stat().st_size > 3.3 * target.stat().st_size
    assert capfd.readouterr().err == ""


def test_a_way_that_is_faster_but_wrong_is_passed_over(tmp_path, monkeypatch):
    """One column is far larger than those that matter, so as int8 activations they would all be zero."""
    monkeypatch.setattr(int8, "_speedup", lambda *_: 2.0)
    graph, head, rows = "g (float[batch, 200] x) => (float[batch, 10] y) { y = MatMul(x, head) }", normal(200, 10), []
    head[0] = 0
    source, target = write_model(tmp_path / "float.onnx", graph, head=head), tmp_path / "int8.onnx"
    for scale in (1, 1e4):
        (inputs := normal(1000, 200))[:, 0] *= scale
        np.savez(tmp_path / "data.npz", features=inputs, labels=(inputs @ head).argmax(1))
        rows.append(verdict := int8.make_int8(source, target, tmp_path / "data.npz", 3))
        assert (verdict.measure, verdict.samples) == ("accuracy", 744) and 0 <= verdict.loss <= 3
        assert np.mean(outputs(target, inputs).argmax(1) == (inputs @ head).argmax(1)) > 0.96
    assert [verdict.way for verdict in rows] == ["static", "weights"]
    assert [reason.split()[0] for reason in rows[1].passed_over if "worse in accuracy" in reason] == [
        "static",
        "dynamic",
    ]


def test_nothing_is_written_if_even_rounding_the_weights_spoils_it(tmp_path):
    graph = "g (float[batch, 200] x) => (float[batch, 10] y) { a = Mul(x, gains) \n y = MatMul(a, head) }"
    gains = np.r_[1e-4, np.ones(199)]
    source = write_model(tmp_path / "float.onnx", graph, gains=gains, head=normal(200, 10) / gains[:, None])
    with pytest.raises(FedgeError, match=r"no int8 model was written: weights int8 is .* worse in squared error"):
        int8.make_int8(source, tmp_path / "int8.onnx", None, 1)
    assert list(tmp_path.iterdir()) == [source]


def test_a_dataset_that_cannot_judge_is_refused(cnn, tmp_path):
    np.save(tmp_path / "few.npy", normal(20, 8, 8, 8))
    np.save(tmp_path / "other.npy", normal(50, 3))
    for name, words in {"few.npy": "each needs 16", "other.npy": r"shape \(50, 3\)", "": "has no train.npz"}.items():
        with pytest.raises(BadInput, match=words):
            int8.make_int8(cnn, tmp_path / "int8.onnx", tmp_path / name, 1)
