"""The owner's daily_bytes: it is never passed, and a job that is too large for it holds up no other."""

import time

import pytest

from support.commands import eventually

ALONE = {"agents": {"min": 1}, "rounds": 1}
# Four bytes each.
MEGABYTE = {"size": 250_000}


def spent(fleet, name):
    return int((fleet.folder / name / "usage").read_text().split()[1])


def next_day(fleet, name):
    fleet.stop(name)
    today = spent(fleet, name)
    (fleet.folder / name / "usage").write_text(f"2020-01-01 {today}")
    fleet.start(name)
    return today


@pytest.mark.slow
def test_an_update_that_can_never_fit_says_so_once_and_small_jobs_run(fleet):
    fleet.add_agents("a", daily_bytes="500kB")
    fleet.until_reason(fleet.submit(params=MEGABYTE, **ALONE), "can never fit its daily byte budget")
    before = spent(fleet, "a")
    time.sleep(11)
    assert spent(fleet, "a") == before < 10_000 and fleet.log("a").count("can never fit") == 1
    fleet.finish(fleet.submit(**ALONE))


@pytest.mark.slow
def test_a_large_download_is_spread_over_days_beside_small_jobs(fleet):
    fleet.add_agents("a", daily_bytes="500kB")
    job = fleet.submit(params=MEGABYTE, transfer={"compression": "fedpaq"}, evaluate={"every": 0}, **ALONE)
    fleet.until_reason(job, "is spread over days")
    fleet.finish(fleet.submit(**ALONE))
    days = [next_day(fleet, "a")]
    eventually(lambda: fleet.log("a").count("sitting out: ") == 2)
    days.append(next_day(fleet, "a"))
    eventually(lambda: f"job {job} printed: training round 1" in fleet.log("a"))
    # The third day brings only what these two left of the megabyte.
    assert all(375_000 <= each <= 400_000 for each in days) and spent(fleet, "a") <= 500_000


@pytest.mark.slow
def test_a_model_that_changes_too_fast_for_the_budget_is_said_never_to_fit(fleet):
    fleet.add_agents("a", daily_bytes="1200kB")
    fleet.add_agents("b")
    fleet.site("b", sleep=0.5)
    fleet.submit(params=MEGABYTE, agents={"min": 1}, rounds=10**6)
    eventually(lambda: "can never fit: it changes faster" in fleet.log("a"))
    assert fleet.finish(fleet.submit(rounds=1))["rounds"][0]["agents"] == ["a", "b"]
    assert spent(fleet, "a") < 1_000_000
