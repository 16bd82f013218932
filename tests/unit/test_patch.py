"""The codecs behind `[transfer]`."""

import itertools
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedge.blob import Blob
from fedge.tensors import patch
from fedge.tensors.layout import DTYPES, SLICE_VALUES, BadPayload, Layout, TensorSpec
from fedge.tensors.model import Model
from fedge_coordinator.rounds.compressing import Downlink
from support.damage import damaged

QUANTISERS = {
    "coarse": patch.nearest(3),
    "fine": patch.nearest(1 / 16),
    "fedpaq": patch.stochastic(4, np.random.default_rng(0)),
    "fedpaq 16": patch.stochastic(16, np.random.default_rng(0)),
    "float16": patch.half_precision,
}
MIXED = Layout(
    [
        *(TensorSpec(f"large {dtype}", dtype, (50, 30)) for dtype in ("F64", "F32", "F16", "BF16")),
        TensorSpec("sliced", "F32", (SLICE_VALUES + 7,)),
        TensorSpec("bias", "F32", (50,)),
        TensorSpec("running_var", "F32", (2000,), is_buffer=True),
        TensorSpec("counter", "I64", (), is_buffer=True),
        TensorSpec("mask", "BOOL", (2000,), is_buffer=True),
    ]
)
ONE = Layout([TensorSpec("w", "F32", (2048,))])


def blob_of(layout, make):
    arrays = (np.asarray(make(t)).astype(DTYPES[t.dtype]) for t in layout.tensors)
    return Blob.of(layout.header + b"".join(array.tobytes() for array in arrays))


def random_blob(layout, seed):
    random = np.random.default_rng(seed)
    return blob_of(layout, lambda tensor: 3 * random.normal(size=tensor.shape))


def tensors(layout, blob):
    places = zip(layout.tensors, layout.offsets, strict=True)
    return {t.name: np.frombuffer(blob.read(offset, t.nbytes), DTYPES[t.dtype]) for t, offset in places}


def send(layout, before, after, quantise, residual=None):
    """The patch, what the receiver makes of it, and the residual."""
    pieces = list(patch.encode(layout, before, after, quantise, residual))
    packed = Blob.of(b"".join(piece.record for piece in pieces))
    received = Blob.of(b"".join(patch.apply(layout, before, packed)))
    assert received.read() == layout.header + b"".join(piece.values.tobytes() for piece in pieces), "bit for bit"
    assert packed.size <= patch.most_bytes(layout)
    return packed, received, Blob.of(b"".join(piece.residual.tobytes() for piece in pieces))


@pytest.mark.parametrize("name", QUANTISERS)
def test_dtypes_are_kept_and_buffers_and_small_tensors_are_exact(name):
    before, after = random_blob(MIXED, 1), random_blob(MIXED, 2)
    old, wanted, got = (
        tensors(MIXED, blob) for blob in (before, after, send(MIXED, before, after, QUANTISERS[name])[1])
    )
    for tensor in ("bias", "running_var", "counter", "mask"):
        np.testing.assert_array_equal(got.pop(tensor), wanted[tensor])
    for tensor, values in got.items():
        change, error = (wanted[tensor].astype(float) - each.astype(float) for each in (old[tensor], values))
        rms, largest = np.sqrt(np.mean(change**2)), np.abs(change).max()
        bound = {"coarse": 1.5 * rms, "fine": rms / 32, "fedpaq": largest / 7}.get(name, largest / 2000)
        assert np.abs(error).max() <= 1.02 * bound + (0.07 if "16" in tensor else 0)


def test_frozen_tensors_cost_nothing():
    model = random_blob(MIXED, 1)
    packed, received, _ = send(MIXED, model, model, patch.nearest(3))
    assert received == model and packed.size < 150


def test_fedpaq_is_unbiased_and_keeps_to_its_bits():
    change, quantise = np.linspace(-1, 1, 101, dtype=np.float32), patch.stochastic(3, np.random.default_rng(0))
    draws = np.array([step * steps for step, steps in (quantise(change) for _ in range(4000))])
    assert len(np.unique(draws)) == 7
    np.testing.assert_allclose(draws.mean(0), change, atol=0.01)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e12])
def test_what_a_coarse_step_leaves_out_is_sent_later(scale):
    random, sent, wanted, residual = np.random.default_rng(0), 0, 0, None
    zeros = blob_of(ONE, lambda _: np.zeros(2048))
    for step in [*[3] * 30, 1, 0.25]:
        change = scale * (random.normal(size=2048) + 0.3)
        _, received, residual = send(ONE, zeros, blob_of(ONE, lambda _, c=change: c), patch.nearest(step), residual)
        sent, wanted = sent + tensors(ONE, received)["w"], wanted + change
    assert np.abs(sent - wanted).max() < 0.25 * scale < np.abs(wanted).mean() / 30


def test_a_change_that_is_the_same_everywhere_gets_through():
    zeros, ones = (blob_of(ONE, lambda _, v=value: np.full(2048, v)) for value in (0, 1))
    assert send(ONE, zeros, ones, patch.nearest(3))[1] == ones


@pytest.mark.parametrize("name", QUANTISERS)
def test_nan_reaches_the_check_that_names_it(name):
    model = Model(ONE, random_blob(ONE, 0))
    spoilt = blob_of(ONE, lambda _: np.where(np.arange(2048) == 5, np.nan, 1))
    with pytest.raises(BadPayload, match="w holds NaN"):
        model.distance_to(send(ONE, model.blob, spoilt, QUANTISERS[name])[1])


SMALL = Layout([*ONE.tensors, TensorSpec("b", "F32", (4,))])
BASE = random_blob(SMALL, 0)


@settings(max_examples=500)
@given(damaged(send(SMALL, BASE, random_blob(SMALL, 1), patch.nearest(3))[0].read()))
def test_a_damaged_patch_is_refused_or_gives_a_whole_model(data):
    with suppress(BadPayload):
        assert len(b"".join(patch.apply(SMALL, BASE, Blob.of(data)))) == SMALL.size


@given(st.integers(0, 100), st.sampled_from([0.1, 3]))
@settings(max_examples=6)
def test_an_agent_that_missed_rounds_gets_whichever_is_smaller(tmp_path_factory, seed, step):
    folder, numbers = tmp_path_factory.mktemp("downlink"), itertools.count()
    layout = Layout([TensorSpec("w", "F32", (40_000,))])
    models, sizes, downlink = [Model(layout, random_blob(layout, seed))], [], Downlink()
    for number in range(1, 30):
        target = Model(layout, random_blob(layout, seed + number))
        codec = {"name": "nearest", "step": step}
        model, downlink = downlink.advance(models[-1], target, codec, lambda: folder / str(next(numbers)))
        sizes.append(downlink.between(models[-1].blob.digest, model.blob.digest).size)
        models.append(model)
    for index, held in enumerate(models[:-1]):
        patches = downlink.between(held.blob.digest, model.blob.digest)
        assert (patches is not None) == (sum(sizes[index:]) < model.blob.size)
        assert not patches or b"".join(patch.apply(layout, held.blob, patches)) == model.blob.read()
