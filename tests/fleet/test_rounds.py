"""FedAvg rounds on real daemons."""

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def plain_sites(trio):
    for name in "abc":
        trio.site(name)


@pytest.mark.parametrize("size", [4, 300_000], ids=["in the message", "in chunks"])
def test_the_mean_is_weighted_by_samples(trio, size):
    for name, samples, step in (("a", 1, 8), ("b", 3, 0), ("c", 4, 2)):
        trio.site(name, samples=samples, step=step)
    job = trio.finish(trio.submit(rounds=3, params={"size": size}))
    # (1 * 8 + 3 * 0 + 4 * 2) / 8 = 2 a round.
    assert np.all(trio.weights(job["id"])["weight"] == 6)
    assert np.all(trio.weights(job["id"], 1)["weight"] == 2)
    first, second, _ = job["rounds"]
    assert second["agents"] == ["a", "b", "c"] and second["rejected"] == []
    assert second["metrics"] == {"train_loss": 0.5}
    assert 3 * 4 * size < second["bytes_up"] < 3 * (4 * size + 500)
    assert first["bytes_down"] > 2 * first["bytes_up"], "the job's folder, the first model, and one to evaluate"
