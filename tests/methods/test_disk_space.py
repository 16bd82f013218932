"""The coordinator waits for the room that a round needs, so that must be no less than it takes, nor much more."""

import itertools

import numpy as np
import pytest
from torch import nn

from fedge.tensors.layout import Layout
from fedge_coordinator.rounds.disk_space import round_bytes
from support.in_process import Line, Run

ROWS = np.random.default_rng(0).normal(size=(2, 20_000)), np.ones((2, 1))


class Noisy(Line):
    """Its updates are as hard to compress as any."""

    def model(self):
        return super().model().float()

    def train(self, model, data):
        model.weight.data += nn.init.normal_(model.weight.data.clone())
        return {}


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedadam", "scaffold", "gossip"])
def test_a_round_writes_as_many_models_as_its_method_says(tmp_path, name):
    run = Run(tmp_path, Line, dict.fromkeys("abc", ROWS), method={"name": name}, train={"lr": 1e-6}).play(1)
    written = sum(path.stat().st_size for path in run.made if path.exists())
    assert written / run.blobs(1)["model"].size == pytest.approx(run.job.method.models_written(3), 0.01)


PRIVACY = {"plain": {}, "secure": {"secure_aggregation": True}, "noised": {"noise": 1, "clip": 1}}


@pytest.mark.parametrize("name", ["fedavg", "fedadam"])
@pytest.mark.parametrize(
    ("compression", "privacy"), [("fedpaq", "plain"), *itertools.product(["none", "auto", "float16"], PRIVACY)]
)
def test_compression_and_privacy_are_allowed_for(tmp_path, name, compression, privacy):
    def measure(reply, start):
        uploads.append(reply.payload.size)
        return reply.payload

    settings = {"method": {"name": name}, "transfer": {"compression": compression}, "privacy": PRIVACY[privacy]}
    uploads = []
    run = Run(tmp_path, Noisy, dict.fromkeys("abc", ROWS), tamper=measure, rounds=9, **settings).play(3)
    before = len(run.made)
    run.play(4)
    # Under privacy, what a device uploads is among the files that were made.
    written = sum(uploads[-3:]) * (privacy == "plain") + sum(
        path.stat().st_size for path in run.made[before:] if path.exists()
    )
    # The metrics' tables of a secure sum, a few kilobytes each, come out of the coordinator's reserve.
    assert written - 20_000 <= round_bytes(run.job, Layout.read(run.blobs(1)["model"]), 3) < 1.75 * written
