"""The coordinator waits for the room that a method says it needs, so that must be what it takes."""

import numpy as np
import pytest

from support.in_process import Line, Run


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedadam", "scaffold", "gossip"])
def test_a_round_writes_as_many_models_as_its_method_says(tmp_path, name):
    rows = np.random.default_rng(0).normal(size=(2, 20_000)), np.ones((2, 1))
    run = Run(tmp_path, Line, dict.fromkeys("abc", rows), method={"name": name}, train={"lr": 1e-6}).play(1)
    written = sum(path.stat().st_size for path in run.made if path.exists())
    assert written / run.blobs(1)["model"].size == pytest.approx(run.job.method.models_written(3), 0.01)
