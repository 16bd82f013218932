"""Median, trimmed mean and multi-Krum."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import trim_mean
from sklearn.datasets import load_digits
from torch import nn

from fedge.blob import Blob
from fedge.exchange.reply import Reply
from fedge.exchange.script import Ask
from fedge.exchange.who import Sample
from fedge.exchange.work import Work
from fedge.method_names import choose_method
from fedge.methods import Round
from fedge.tensors.layout import DTYPES, Layout, TensorSpec
from fedge.tensors.model import Model
from support.in_process import Given, Run


def combine(rows, path, dtype="F32", **table):
    """The weights, and the outcome, when each row is an agent's update."""
    layout = Layout([TensorSpec("w", dtype, (len(rows[0]),))])
    base, *payloads = (Blob.of(layout.header + np.asarray(r, DTYPES[dtype]).tobytes()) for r in (rows[0] * 0, *rows))
    script = choose_method(table).run_round(
        Round(1, Model(layout, base), {}, Ask(Work("train", 1), Sample(1)), lambda: path, None)
    )
    next(script)
    tracemalloc.clear_traces()
    with pytest.raises(StopIteration) as end:
        script.send([Reply(f"n{index}", 1 + 99 * index, {}, 0, blob) for index, blob in enumerate(payloads)])
    outcome = end.value.value
    return np.frombuffer(outcome.model.blob.read(len(layout.header)), DTYPES[dtype]), outcome


@settings(max_examples=30)
@given(st.integers(5, 20), st.integers(0, 99), st.sampled_from(["F32", "F64"]))
def test_they_match_numpy_scipy_and_the_definition_of_krum(agents, seed, dtype):
    rows = np.random.default_rng(seed).normal(size=(agents, 7)).astype(DTYPES[dtype])
    assert_allclose(combine(rows, None, dtype, name="median")[0], np.median(rows, axis=0), atol=1e-6)
    assert_allclose(combine(rows, None, dtype, name="trimmed_mean", trim=0.25)[0], trim_mean(rows, 0.25), atol=1e-6)
    faulty = (agents - 3) // 2
    scores = [
        sum(sorted(((a - b) ** 2).sum() for b in np.delete(rows, i, 0))[: agents - faulty - 2])
        for i, a in enumerate(rows)
    ]
    ranked = np.argsort(scores)
    weights, outcome = combine(rows, None, dtype, name="multi_krum", faulty=faulty)
    assert_allclose(weights, rows[ranked[:-faulty]].mean(axis=0), atol=1e-6)
    assert set(outcome.details["left_out"]) == {f"n{index}" for index in ranked[-faulty:]}
    assert len(outcome.updates) == agents
    assert np.all(combine(rows, None, dtype, name="multi_krum", faulty=faulty, keep=1)[0] == rows[ranked[0]])


@pytest.mark.parametrize("dtype", ["BF16", "F16", "I64", "U8"])
def test_other_dtypes_keep_their_type(dtype):
    rows = np.array([[1, 9], [2, 7], [100, 8]])
    assert list(combine(rows, None, dtype, name="median")[0]) == [2, 8]
    assert list(combine(rows, None, dtype, name="trimmed_mean", trim=0.01)[0]) == [2, 8], "at least one is trimmed"


@pytest.mark.parametrize("name", ["median", "multi_krum"])
def test_memory_does_not_grow_with_the_cohort(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fedge.tensors.reduce.STACK_VALUES", 2**16)
    rows = np.random.default_rng(0).normal(size=(100, 40_000)).astype(np.float32)
    tracemalloc.start()
    try:
        weights, _ = combine(rows, tmp_path / "model", name=name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < rows.nbytes / 5
    assert name != "median" or np.allclose(weights, np.median(rows, axis=0))


class Digits(Given):
    def model(self):
        return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def flip_and_scale(reply, start):
    if reply.agent not in ("n3", "n7"):
        return reply.payload
    header = Layout.read(start).header
    before, after = (np.frombuffer(blob.read(len(header)), np.float32) for blob in (start, reply.payload))
    return Blob.of(header + (before - 10 * (after - before)).tobytes())


def test_two_liars_in_ten_cost_at_most_three_points(tmp_path):
    x, y = load_digits(return_X_y=True)
    parts = np.array_split(np.random.default_rng(0).permutation(len(y)), 10)
    sites = {f"n{i}": (x[p[40:]] / 16, y[p[40:]], x[p[:40]] / 16, y[p[:40]]) for i, p in enumerate(parts)}

    def accuracy(tamper, **method):
        settings = {"rounds": 12, "train": {"lr": 0.2, "momentum": 0.9, "epochs": 2}, "evaluate": {"every": 0}}
        return Run(tmp_path, Digits, sites, None, tamper, method=method, **settings).play().metric("accuracy")[-1]

    clean = accuracy(None)
    assert clean > 0.93 and accuracy(flip_and_scale) < 0.5
    for method in ({"name": "median"}, {"name": "trimmed_mean"}, {"name": "multi_krum", "faulty": 2}):
        assert accuracy(flip_and_scale, **method) > clean - 0.03, method
