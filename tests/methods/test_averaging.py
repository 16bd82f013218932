"""FedAvg's weights, and the optimisers on the coordinator."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch import nn

from fedge.blob import Blob
from fedge.exchange.reply import Reply
from fedge.methods import FedAvg
from support.in_process import Given, Line, Run
from support.regression import FULL_BATCH, descend, make_sites, mean, w_of

SITES = make_sites()
SERVER_OPTIMIZERS = ["fedavgm", "fedadagrad", "fedadam", "fedyogi"]


def shares(samples, **settings):
    return FedAvg(name="fedavg", **settings).shares([Reply("a", n, {}, 0, Blob.of(b"")) for n in samples])


def test_shares_by_samples_equal_and_capped():
    assert shares([1, 3]) == [0.25, 0.75]
    assert shares([1, 3], weighting="equal") == [0.5, 0.5]
    # Capping the first lifts the second over the cap too; the last 0.2 goes one to three.
    assert shares([1000, 100, 1, 3], max_share=0.4) == pytest.approx([0.4, 0.4, 0.05, 0.15])


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=20), st.floats(0.01, 1))
def test_capped_shares_sum_to_one_and_keep_their_order(samples, cap):
    found = shares(sorted(samples), max_share=cap)
    assert math.fsum(found) == pytest.approx(1) and found == sorted(found)
    assert max(found) <= max(cap, 1 / len(samples))


def test_equal_weighting_ignores_sizes(tmp_path):
    run = Run(tmp_path, Line, SITES, rounds=1, train=FULL_BATCH, method={"weighting": "equal"}).play()
    assert_allclose(w_of(run), np.mean([descend(site, np.zeros(2)) for site in SITES.values()], axis=0))


@pytest.mark.parametrize("name", SERVER_OPTIMIZERS)
def test_server_optimizers_follow_their_papers(tmp_path, name):
    """Field fault 25."""
    eta, beta1, beta2, tau = 0.3, 0.8, 0.7, 0.05
    keys = {"fedavgm": {"momentum": beta1}, "fedadagrad": {"beta1": beta1, "tau": tau}}
    method = {"name": name, "server_lr": eta, **keys.get(name, {"beta1": beta1, "beta2": beta2, "tau": tau})}
    run = Run(tmp_path, Line, SITES, train=FULL_BATCH, method=method).play()
    x, m, v = np.zeros(2), 0, tau**2
    for number in (1, 2, 3):
        delta = mean(SITES, {agent: descend(site, x) - x for agent, site in SITES.items()})
        m = beta1 * m + (1 if name == "fedavgm" else 1 - beta1) * delta
        if name == "fedadagrad":
            v = v + delta**2
        elif name == "fedyogi":
            v = v - (1 - beta2) * delta**2 * np.sign(v - delta**2)
        else:
            v = beta2 * v + (1 - beta2) * delta**2
        x = x + eta * (m if name == "fedavgm" else m / (np.sqrt(v) + tau))
        assert_allclose(w_of(run, number), x, rtol=1e-12)


class Mixed(Given):
    """Every round adds 1/64 to each weight, in several dtypes and over several slices."""

    def model(self):
        model = nn.BatchNorm1d(1)
        model.running_var.fill_(0.01)
        model.wide = nn.Parameter(torch.zeros(300_000))
        model.narrow = nn.Parameter(torch.zeros(3, dtype=torch.float16))
        model.still = nn.Parameter(torch.ones(2), requires_grad=False)
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
        return model

    def train(self, model, data):
        model.wide.data += 1 / 64
        model.narrow.data += 1 / 64
        model.running_var.fill_(0.001)
        model.num_batches_tracked += 2


@pytest.mark.parametrize("name", SERVER_OPTIMIZERS)
def test_buffers_bypass_the_server_optimizer_and_defaults_stay_finite(tmp_path, name):
    """Field faults 24 and 25."""
    run = Run(tmp_path, Mixed, SITES, method={"name": name}).play()
    assert run.weights(1)["running_var"] == np.float32(0.001)
    last = run.weights()
    assert last["num_batches_tracked"] == 6 and list(last["mask"]) == [0, -math.inf] and list(last["still"]) == [1, 1]
    assert 0 < last["wide"][0] < 1 and np.all(last["wide"] == last["wide"][0])
    assert_allclose(last["narrow"], last["wide"][:3], rtol=2e-3)


@pytest.mark.parametrize("name", [*SERVER_OPTIMIZERS, "scaffold", "gossip"])
def test_a_restart_changes_no_bit(tmp_path, name):
    settings = {"rounds": 6, "method": {"name": name}, "train": {"batch_size": 2}}
    whole, cut = Run(tmp_path, Line, SITES, **settings).play(), Run(tmp_path, Line, SITES, **settings).play(3).play()
    assert len(whole.blobs()) > 1
    assert whole.contents() == cut.contents()
