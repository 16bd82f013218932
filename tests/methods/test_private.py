"""Private tensors: personal heads and FedBN."""

import numpy as np
import pytest
import safetensors.numpy
from torch import nn

from fedge.errors import FedgeError
from fedge.worker_messages import Request
from support.in_process import Given, Run


def shifted(shift, classes=2, seed=0):
    x = np.random.default_rng(seed).normal(size=(120, 2))
    y = np.digitize(x[:, 0], np.linspace(-1, 1, classes + 1)[1:-1])
    return x[:80] + shift, y[:80], x[80:] + shift, y[80:]


class Normed(Given):
    def model(self):
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))


class Headed(Given):
    def describe(self, path):
        return {"classes": set(self.sites[path.name][1])}

    def model(self):
        classes = len((self.local or self.schema)["classes"])
        return nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, classes))


def test_fedbn_keeps_each_site_s_statistics_at_home(tmp_path):
    sites, train = {"a": shifted(-5), "b": shifted(5, seed=1)}, {"lr": 0.3, "epochs": 5}
    run = Run(tmp_path, Normed, sites, rounds=4, train=train, method={"name": "fedbn"}).play(2).play()
    assert run.weights().keys() == {"1.weight", "1.bias"}
    for agent, shift in (("a", -5), ("b", 5)):
        kept = run.kept(agent)
        assert kept["0.running_mean"] == pytest.approx([shift] * 2, abs=0.4)
        assert kept["0.num_batches_tracked"] == 4 * 5 * 3
    assert run.metric("accuracy")[-1] > 0.9
    assert Run(tmp_path, Normed, sites, rounds=4, train=train).play().metric("accuracy")[-1] < 0.8


def test_heads_differ_in_shape_and_survive_restarts(tmp_path):
    sites = {"a": shifted(0, 2), "b": shifted(0, 4, seed=1)}
    settings = {"model": {"private": ["2.*"]}, "train": {"momentum": 0.5, "keep_optimizer": True}}
    whole, cut = (
        Run(tmp_path, Headed, sites, **settings).play(),
        Run(tmp_path, Headed, sites, **settings).play(1).play(),
    )
    assert whole.weights().keys() == {"0.weight", "0.bias"}
    assert [whole.kept(agent)["2.weight"].shape for agent in "ab"] == [(2, 8), (4, 8)]
    assert all(whole.kept_file(agent).read_bytes() == cut.kept_file(agent).read_bytes() for agent in "ab")
    assert whole.contents() == cut.contents()
    blobs = {**whole.blobs(0), **whole.blobs()}
    with pytest.raises(FedgeError, match=r"depends on private tensors \(2.weight, 2.bias\)"):
        whole.call("", Request("export", 3, {"metadata": {}}), blobs)


def test_a_head_starts_again_when_its_classes_change(tmp_path):
    sites = {"a": shifted(0, 2), "b": shifted(0, 4)}
    train = {"optimizer": "adam", "keep_optimizer": True}
    run = Run(tmp_path, Headed, sites, model={"private": ["2"]}, train=train).play(1)
    sites["a"] = shifted(0, 3)
    assert run.play().kept("a")["2.weight"].shape == (3, 8)


@pytest.mark.parametrize(("fresh", "start"), [([], 7), (["0"], 1)])
def test_private_tensors_start_from_the_first_weights_on_a_late_device_too(tmp_path, fresh, start):
    tensors = {name: np.full_like(tensor.numpy(), 7) for name, tensor in Normed().model().state_dict().items()}
    safetensors.numpy.save_file(tensors, path := tmp_path / "init.safetensors")
    settings = {"model": {"weights": str(path), "fresh": fresh}, "method": {"name": "fedbn"}, "train": {"lr": 0}}
    run = Run(tmp_path, Normed, {"a": shifted(0), "b": shifted(0)}, {1: "a", 2: "a", 3: "ab"}.get, **settings)
    assert np.all(run.play(2).play().weights()["1.weight"] == 7)
    assert [list(run.kept(agent)["0.weight"]) for agent in "ab"] == [[start] * 2] * 2


def test_a_device_that_never_trained_its_head_does_not_evaluate(tmp_path):
    run = Run(tmp_path, Normed, {"a": shifted(0), "b": shifted(0)}, lambda _: "a", method={"name": "fedbn"}).play()
    samples = [run.call(agent, Request("evaluate", 3), run.asks[-1].work.inputs)[0].samples for agent in "ab"]
    assert samples == [40, 0]


@pytest.mark.parametrize("settings", [{"model": {"private": ["head.*"]}}, {"method": {"name": "fedbn"}}])
def test_a_pattern_that_matches_nothing_fails_before_anything_is_sent(tmp_path, settings):
    run = Run(tmp_path, Headed, {"a": shifted(0)}, **settings)
    with pytest.raises(FedgeError, match="matches no tensor"):
        run.play()
    assert not run.checkpoints
