from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedge.blob import Blob
from fedge.link.transfer import Arrival, Corrupt
from fedge.tensors.layout import DTYPES, SLICE_VALUES, BadPayload, Layout, TensorSpec
from fedge.tensors.model import Model
from fedge.tensors.reduce import weighted_mean


def model_of(values, dtype="F32", is_buffer=False):
    layout = Layout([TensorSpec("t", dtype, (len(values),), is_buffer)])
    return Model(layout, Blob.of(layout.header + np.array(values, DTYPES[dtype]).tobytes()))


def mean(base, updates, samples, dtype="F32", path=None, **role):
    model, blobs = model_of(base, dtype, **role), [model_of(update, dtype, **role).blob for update in updates]
    shares = [each / sum(samples) for each in samples]
    result = model.rewrite(lambda piece: weighted_mean(piece, model.blob, blobs, shares), path)
    return np.concatenate([piece.read(result.blob) for piece in model.layout.slices])


@given(st.lists(st.tuples(st.floats(-1024, 1024, width=32), st.integers(1, 10**6)), min_size=1, max_size=30))
def test_the_mean_agrees_with_exact_arithmetic(pairs):
    exact = sum(Fraction(value) * samples for value, samples in pairs) / sum(samples for _, samples in pairs)
    result = mean([0], [[value] for value, _ in pairs], [samples for _, samples in pairs])
    assert result[0] == pytest.approx(float(exact), rel=2**-23, abs=1e-11)


@pytest.mark.parametrize(
    ("dtype", "value"), [("F16", 60000), ("BF16", 1.5), ("F64", 0.1), ("I64", 2**62 + 1), ("U8", 255)]
)
def test_what_nobody_changed_stays_exact(dtype, value):
    assert mean([value], [[value]] * 300, range(1, 301), dtype)[0] == DTYPES[dtype].type(value)


def test_integers_round_and_booleans_vote():
    assert mean([10], [[11], [20]], [3, 1], "I64").tolist() == [13]
    assert mean([0, 0], [[1, 0], [0, 1]], [3, 1], "BOOL").tolist() == [True, False]


def test_a_tensor_of_several_slices(tmp_path):
    first, second = np.random.default_rng(0).normal(size=(2, 2 * SLICE_VALUES + 5)).astype(np.float32)
    np.testing.assert_allclose(
        mean(first, [first, second], [1, 3], path=tmp_path / "m"), (first + 3 * second) / 4, atol=1e-6
    )
    assert model_of(first).distance_to(model_of(second).blob) == pytest.approx(np.linalg.norm(first - second), rel=1e-4)


def test_a_mask_may_keep_its_infinities_but_gain_none():
    mask = model_of([-np.inf, 0], is_buffer=True)
    mask.check_finite()
    assert mask.distance_to(model_of([-np.inf, 3], is_buffer=True).blob) == 3
    assert mean([-np.inf, 0], [[-np.inf, 1]] * 2, [1, 2], is_buffer=True).tolist() == [-np.inf, 1]
    with pytest.raises(BadPayload, match="t holds infinity"):
        mask.distance_to(model_of([-np.inf, np.inf], is_buffer=True).blob)


def test_a_huge_but_finite_update_has_a_norm():
    assert model_of([0, 0]).distance_to(model_of([3e37, 4e37]).blob) == pytest.approx(5e37)


def test_a_model_that_would_not_be_finite_is_never_made():
    with pytest.raises(BadPayload, match="t holds infinity"):
        model_of([1], "F16").rewrite(lambda piece: np.array([1e6]), None)


@given(st.binary(min_size=1, max_size=50), st.lists(st.integers(1, 20)), st.binary(max_size=100))
def test_an_arrival_resumes_wherever_it_stopped(tmp_path_factory, data, lengths, old_content):
    folder, blob, reached = tmp_path_factory.mktemp("arrival"), Blob.of(data), 0
    (folder / "spare").write_bytes(old_content)
    for length in [*lengths, len(data), 1]:
        with Arrival(folder / "blob", blob.digest, blob.size, folder / "spare") as arrival:
            assert arrival.offset == reached
            if piece := data[reached : reached + length]:
                arrival.append(piece)
            if (reached := reached + len(piece)) == len(data):
                arrival.finish()
    assert (folder / "blob").read_bytes() == data


def test_an_arrival_takes_neither_too_much_nor_the_wrong_bytes(tmp_path):
    with Arrival(tmp_path / "blob", Blob.of(b"abc").digest, 3) as arrival:
        with pytest.raises(Corrupt):
            arrival.append(b"abcd")
        arrival.append(b"abd")
        with pytest.raises(Corrupt):
            arrival.finish()
    assert not list(tmp_path.iterdir())
