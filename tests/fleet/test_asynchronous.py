"""FedBuff, with agents of very different speeds."""

import numpy as np
import pytest

from fedge_admin.simulation import simulate
from support.jobs import write_job, write_site
from support.relay import Relay


def expected_weight(rounds, steps):
    """Each update is its agent's step, whatever model it began from, so the rule can be replayed from the record."""
    return sum(
        steps[agent] / np.sqrt(1 + staleness) / len(each["agents"])
        for each in rounds
        for agent, staleness in each["method"]["staleness"].items()
    )


@pytest.mark.slow
def test_the_fast_progress_and_the_slow_count_by_their_staleness_across_a_kill(fleet):
    steps = {"a": 1, "b": 2, "c": 3, "d": 4, "slow": 50}
    fleet.add_agents(*steps)
    for name, step in steps.items():
        fleet.site(name, step=step, sleep=0.1)
    (gate := fleet.data("slow") / "gate").touch()
    job = fleet.submit(rounds=10_000, params={"size": 50_000}, method={"name": "fedbuff", "max_staleness": 10_000})
    fleet.until(job, lambda view: view["round"] >= 20)
    fleet.restart("coordinator")
    before = fleet.show(job)["round"]
    fleet.until(job, lambda view: view["round"] > before + 3)
    gate.unlink()
    fleet.until(job, lambda view: any("slow" in each["agents"] for each in view["rounds"]))
    rounds = fleet.client.call("AbortJob", job=job)["rounds"]
    first_slow = next(each for each in rounds if "slow" in each["agents"])
    assert first_slow["method"]["staleness"]["slow"] == first_slow["round"] - 1 > 20
    assert fleet.log("slow").count("training round 1\n") == 1
    assert all(len(each["agents"]) == 2 and not each["rejected"] for each in rounds)
    np.testing.assert_allclose(fleet.weights(job)["weight"], expected_weight(rounds, steps), rtol=1e-5)


@pytest.mark.slow
def test_transfers_on_a_slow_link_span_many_rounds(fleet):
    with Relay(fleet.port) as relay:
        fleet.add_agents("fast")
        fleet.add_agents("far", coordinator=relay.address)
        fleet.site("fast", sleep=0.02)
        relay.bytes_per_second = 200_000
        method = {"name": "fedbuff", "max_staleness": 10_000}
        job = fleet.submit(rounds=10_000, params={"size": 100_000}, method=method, agents={"min": 1})
        done = fleet.until(job, lambda view: any("far" in each["agents"] for each in view["rounds"]))
        assert done["round"] > 10 and relay.moved["up"] < 1.3 * 400_000


@pytest.mark.parametrize(("max_staleness", "compression"), [(100, "auto"), (5, "none")])
def test_work_past_the_staleness_limit_starts_again(tmp_path, max_staleness, compression):
    steps = {name: step for step, name in enumerate("abcde", start=1)}
    for name, step in steps.items():
        write_site(tmp_path / "data" / name, step=step)
    settings = {"method": {"name": "fedbuff", "max_staleness": max_staleness}, "transfer": {"compression": compression}}
    job = write_job(tmp_path / "job", rounds=60, params={"size": 2000}, **settings)
    done = simulate(job, tmp_path / "data", split="folders", slow=0.2, slowdown=20, quiet=True, workers=1)
    oldest = max(staleness for each in done["rounds"] for staleness in each["method"]["staleness"].values())
    was_restarted = any(each["method"]["too_stale"] for each in done["rounds"])
    # Four agents fill a buffer of two twice for each update of theirs, so the slow one's is about 40 rounds old.
    assert (35 < oldest < 45 and not was_restarted) if max_staleness == 100 else (oldest <= 5 and was_restarted)
    assert done["virtual_seconds"] < 0.04
