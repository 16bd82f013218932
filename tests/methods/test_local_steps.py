"""What acts on a device's optimiser: FedProx, SCAFFOLD, schedules and kept state."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from fedge.errors import FedgeError
from fedge.settings.job import Train
from support.in_process import Given, Line, Run
from support.regression import FULL_BATCH, descend, make_sites, mean, optimum, w_of

SITES = make_sites()


class OwnLoop(Line):
    def train(self, model, data):
        optimizer, (x, y) = self.stepped(model), data.tensors
        for _ in range(3):
            optimizer.zero_grad()
            self.loss(model(x), y).backward()
            optimizer.step()

    def stepped(self, model):
        return self.optimizer(model)


class Bypasses(OwnLoop):
    def stepped(self, model):
        self.optimizer(model)
        return torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("task", [Line, OwnLoop])
def test_fedprox_adds_the_proximal_gradient(tmp_path, task):
    run, w = Run(tmp_path, task, SITES, train=FULL_BATCH, method={"name": "fedprox", "mu": 2}).play(), np.zeros(2)
    for number in (1, 2, 3):
        w = mean(SITES, {a: descend(site, w, lambda local, w=w: 2 * (local - w)) for a, site in SITES.items()})
        assert_allclose(w_of(run, number), w, rtol=1e-12)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": {"name": "fedprox"}},
        {"method": {"name": "scaffold"}},
        {"train": {"schedule": "cosine"}},
        {"train": {"keep_optimizer": True}},
    ],
)
def test_a_loop_that_bypasses_the_optimizer_fails(tmp_path, settings):
    with pytest.raises(FedgeError, match=r"Task\.train bypasses"):
        Run(tmp_path, Bypasses, SITES, **settings).play()


def test_fedavg_does_not_mind_a_bypass(tmp_path):
    run = Run(tmp_path, Bypasses, SITES, rounds=1).play()
    assert_allclose(w_of(run), mean(SITES, {agent: descend(site, np.zeros(2)) for agent, site in SITES.items()}))


def test_a_closure_is_refused_because_it_would_undo_the_correction(tmp_path):
    class Closure(Line):
        def train(self, model, data):
            self.optimizer(model).step(lambda: self.loss(model(data.tensors[0]), data.tensors[1]).backward())

    with pytest.raises(FedgeError, match="closure"):
        Run(tmp_path, Closure, SITES, method={"name": "fedprox"}).play()


@pytest.mark.parametrize("name", ["fedprox", "scaffold"])
def test_corrections_take_sparse_tied_frozen_unused_and_private_parameters(tmp_path, name):
    class Odd(Given):
        def model(self):
            model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 2))
            model[2].weight = model[1].weight
            model[1].bias.requires_grad_(False)
            model.unused = nn.Parameter(torch.ones(2))
            return model

    sites = {"a": ([0, 1, 2], [0, 1, 0]), "b": ([2, 3], [1, 1])}
    run = Run(tmp_path, Odd, sites, method={"name": name}, model={"private": ["3.*"]}, train={"steps": 2}).play()
    moved = {name for name, tensor in run.weights().items() if (tensor != run.weights(0)[name]).any()}
    assert moved == {"0.weight", "1.weight", "2.bias"}


def test_scaffold_follows_its_paper_when_agents_come_and_go(tmp_path):
    cohorts = {1: "abc", 2: "ab", 3: "bc", 4: "ac"}
    method = {"name": "scaffold", "weighting": "equal", "server_lr": 0.8}
    run = Run(tmp_path, Line, SITES, cohorts.get, rounds=4, train=FULL_BATCH, method=method).play()
    x, c, own = np.zeros(2), np.zeros(2), dict.fromkeys(SITES, np.zeros(2))
    for number, cohort in cohorts.items():
        ends = {i: descend(SITES[i], x, lambda _, term=c - own[i]: term) for i in cohort}
        renewed = {i: own[i] - c + (x - ends[i]) / (3 * 0.1) for i in cohort}
        x = x + 0.8 * np.mean([ends[i] - x for i in cohort], axis=0)
        c = c + len(cohort) / len(SITES) * np.mean([renewed[i] - own[i] for i in cohort], axis=0)
        own |= renewed
        assert_allclose(w_of(run, number), x, rtol=1e-10)
    assert list(run.records[0]["metrics"]) == ["train_loss"]


def test_scaffold_reaches_the_pooled_optimum_where_fedavg_drifts(tmp_path):
    def error(name):
        train, late_joiner = FULL_BATCH | {"steps": 10, "lr": 0.05}, lambda number: "ab" if number < 3 else "abc"
        run = Run(tmp_path, Line, SITES, late_joiner, rounds=40, train=train, method={"name": name}).play()
        return np.abs(w_of(run) - optimum(SITES)).max()

    assert error("scaffold") < 1e-5 and error("fedavg") > 0.03


def test_scaffold_refuses_a_task_s_own_adam(tmp_path):
    class WithAdam(Line):
        def optimizer(self, model):
            return torch.optim.Adam(model.parameters())

    with pytest.raises(FedgeError, match="plain SGD"):
        Run(tmp_path, WithAdam, SITES, method={"name": "scaffold"}).play()


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({"schedule": "cosine"}, [1, 0.8535533906, 0.5, 0.1464466094]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "step", "decay": 0.5}, [1, 0.5, 0.25, 0.125]),
        ({"schedule": "step", "decay": 0.1, "decay_every": 2}, [1, 1, 0.1, 0.1]),
        ({"schedule": "linear", "warmup": 1}, [0.5, 1, 2 / 3, 1 / 3]),
    ],
)
def test_schedules_run_over_rounds(tmp_path, settings, scales):
    assert [Train(**settings).lr_scale(number, 4) for number in (1, 2, 3, 4)] == pytest.approx(scales)
    w = np.zeros(2)
    for scale in scales:
        w = descend(SITES["a"], w, lr=0.1 * scale)
    assert_allclose(w_of(Run(tmp_path, Line, {"a": SITES["a"]}, rounds=4, train=FULL_BATCH | settings).play()), w)


@pytest.mark.parametrize("optimizer", [{"momentum": 0.9}, {"optimizer": "adam"}, {"optimizer": "rmsprop"}])
def test_with_a_kept_optimizer_rounds_are_one_unbroken_run(tmp_path, optimizer):
    def train(rounds, **more):
        return Run(tmp_path, Line, {"a": SITES["a"]}, rounds=rounds, train=FULL_BATCH | optimizer | more)

    unbroken = w_of(train(1, steps=9).play())
    assert_allclose(w_of(train(3, keep_optimizer=True).play(1).play()), unbroken, rtol=1e-9)
    assert not np.allclose(w_of(train(3).play()), unbroken, rtol=1e-3)
