"""The canary's decisions, and which version a device should run."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedge.errors import BadInput, FedgeError
from fedge.serving.tolerance import is_within
from fedge.v1 import rollout_pb2 as pb
from fedge_admin.commands.models import parse_share
from fedge_coordinator.model_versions import (
    Contents,
    Device,
    Holding,
    RolloutPolicy,
    TrialReport,
    Version,
    target,
    to_retire,
    to_roll_back,
)
from fedge_coordinator.rollout.canary import decide
from fedge_coordinator.rollout.messages import holding_of

CONTENTS = Contents(job="0" * 8, round=1, metrics={}, dataset="data", files={}, task_version=0, stall=600)
GOOD = TrialReport("ready", samples=100, score=0.9, current_score=0.8, seconds=0.01, current_seconds=0.01)
NO_DATA = TrialReport("ready", "not scored: it has no test data")


def version(number=2, state="canary", **policy):
    policy = RolloutPolicy(**{"metric": "accuracy", "canary": 0.1, **policy})
    return Version(f"id{number}", "digits", number, state, "", 0, "admin", policy, CONTENTS)


def devices(number, **fields):
    usual = {"datasets": ["data"], "holding": Holding("id1")}
    return [Device(f"pi-{index}", f"pi-{index}", **usual | fields) for index in range(number)]


def play(trying, fleet, answer, elapsed=0):
    """Each device that is invited answers at once. Returns the last decision, and who was asked."""
    asked = []
    while (decision := decide(trying, fleet, elapsed)).invite:
        asked += [device.name for device in decision.invite]
        trying = replace(trying, canaries=frozenset(asked))
        for device in decision.invite:
            holding = replace(device.holding, trials={trying.id: answer(device.name)})
            fleet = [replace(other, holding=holding) if other is device else other for other in fleet]
    return decision, asked


def judged(*trials, **policy):
    return play(version(canary=1, **policy), devices(len(trials)), lambda name: trials[int(name[3:])])[0]


@pytest.mark.parametrize(("fleet", "share", "seats"), [(3, 0.1, 1), (100, 0.07, 7), (25, 0.1, 3), (4, 1, 4)])
def test_the_share_is_rounded_up(fleet, share, seats):
    decision, asked = play(version(canary=share), devices(fleet), lambda _: GOOD)
    assert (decision.state, len(asked)) == ("live", seats)


def test_the_same_devices_come_first_for_every_version_and_as_the_fleet_grows():
    first = play(version(2), devices(100), lambda _: GOOD)[1]
    assert play(version(7), devices(100)[::-1], lambda _: GOOD)[1] == first
    assert play(version(canary=0.2), devices(100), lambda _: GOOD)[1][:10] == first
    assert len(set(play(version(), devices(101), lambda _: GOOD)[1]) - set(first)) == 1


def test_a_seat_passes_over_whoever_is_offline_lacks_data_or_must_wait():
    line = play(version(canary=1), devices(10), lambda _: GOOD)[1]
    changes = {line[0]: {"is_online": False}, line[1]: {"datasets": []}, line[2]: {"holding": Holding()}}
    fleet = [replace(device, **changes.get(device.name, {})) for device in devices(10)]
    answers = {line[3]: TrialReport("waiting", "on battery power"), line[4]: NO_DATA, line[5]: TrialReport("skipped")}
    decision, asked = play(version(), fleet, lambda name: answers.get(name, GOOD))
    assert (decision.state, asked) == ("live", line[3:7])


def test_a_fleet_with_no_test_data_is_not_searched_to_its_end():
    decision, asked = play(version(), devices(100), lambda _: NO_DATA)
    assert (decision.state, len(asked)) == ("live", 30) and "none could score it" in decision.reason


def test_a_first_version_needs_only_to_work():
    decision, asked = play(version(1), devices(3, holding=Holding()), lambda _: replace(GOOD, current_score=None))
    assert (decision.state, len(asked)) == ("live", 1) and "no current model" in decision.reason


def test_silence_is_waited_for_and_then_turns_it_back():
    fleet = devices(2, is_online=False)
    waiting, late = decide(version(), fleet, 86399), decide(version(), fleet, 86401)
    assert waiting.state == "canary" and "pi-1 (offline)" in waiting.reason
    assert late.state == "rolled_back" and "no canary could judge it in 24 h" in late.reason
    assert decide(version(), [], 0).reason == "0 of 1 canaries in; waiting for a device that it selects"


def test_devices_without_data_do_not_outvote_one_that_is_away():
    fleet = [*devices(2), Device("far", "far", False, datasets=["data"], holding=Holding("id1"))]
    assert play(version(), fleet, lambda _: NO_DATA)[0].reason == "0 of 1 canaries in; waiting for far (offline)"


@pytest.mark.parametrize(("online", "elapsed", "state"), [(2, 0, "live"), (1, 0, "canary"), (1, 1e6, "live")])
def test_half_of_the_seats_will_do_when_the_rest_are_away(online, elapsed, state):
    fleet = [replace(device, is_online=index < online) for index, device in enumerate(devices(4))]
    trying = replace(version(canary=1), canaries=frozenset(device.id for device in fleet[:online]))
    fleet = [replace(d, holding=Holding("id1", {"id2": GOOD})) if d.is_online else d for d in fleet]
    assert decide(trying, fleet, elapsed).state == state


def test_a_canary_at_work_is_waited_for():
    assert judged(GOOD, TrialReport("checking")).reason == "1 of 2 canaries in; waiting for pi-1 (checking)"


def test_one_failure_turns_it_back_but_only_from_a_canary():
    assert judged(GOOD, TrialReport("failed", "out of memory")).reason == "it failed on pi-1 (out of memory)"
    meddler = Device("x", "x", holding=Holding("id1", {"id2": TrialReport("failed")}))
    assert play(version(), [meddler, *devices(3)], lambda _: GOOD)[0].state == "live"
    assert judged(TrialReport("skipped", "not taken")).reason == "no device can try it: pi-0 (not taken)"


def test_scores_are_weighed_by_samples():
    tiny = replace(GOOD, samples=5, score=0.2)
    assert judged(GOOD, tiny).state == "live"
    worse = judged(GOOD, replace(tiny, samples=100))
    assert worse.state == "rolled_back" and "accuracy went from 0.8 to 0.55 over 200 samples" in worse.reason
    assert judged(GOOD, metric="loss", lower_is_better=True).state == "rolled_back"


def test_latency_counts_only_when_most_devices_are_clearly_slower():
    slow, noisy = replace(GOOD, seconds=0.02), replace(GOOD, seconds=0.0004, current_seconds=0.0001)
    assert [judged(*trials).state for trials in ([noisy], [slow, GOOD], [slow, GOOD, GOOD])] == ["live"] * 3
    assert (
        judged(slow, slow, GOOD).reason == "on 3 devices, a prediction went from 10 ms to 20 ms, over 1.5 times as long"
    )
    assert judged(slow, max_slowdown=3).state == "live"


def test_a_tolerance_is_a_point_of_a_score_or_a_share_of_an_error():
    assert is_within(0.89, 0.9, False, 0.01) and not is_within(0.889, 0.9, False, 0.01)
    assert is_within(89, 89.8, False, 0.01) and not is_within(88, 89.8, False, 0.01)
    assert is_within(50_400, 50_000, True, 0.01) and not is_within(2e-4, 1e-4, True, 0.01)
    assert is_within(0.3 + 1e-9, 0.3, True, 0) and not is_within(math.nan, 0.9, False, 0.01)


reports = st.builds(
    pb.Trial,
    state=st.sampled_from(["fetching", "checking", "ready", "ready", "ready", "waiting", "skipped", "failed", "?"]),
    samples=st.integers(0, 2**64 - 1),
    **dict.fromkeys(("score", "current_score", "seconds", "current_seconds"), st.none() | st.floats()),
)


@given(st.lists(st.tuples(st.booleans(), st.booleans(), reports), max_size=8), st.floats(0.01, 1))
def test_whatever_devices_report_a_decision_comes_by_the_deadline(kinds, share):
    fleet = [
        replace(device, is_online=is_online, datasets=["data"] * has_data)
        for device, (is_online, has_data, _) in zip(devices(len(kinds)), kinds, strict=True)
    ]
    trials = {d.name: holding_of(pb.Holding(trials={"": k[2]})).trials[""] for d, k in zip(fleet, kinds, strict=True)}
    decision, asked = play(version(canary=share), fleet, trials.get)
    assert len(set(asked)) == len(asked) and all(device.is_online for device in fleet if device.name in asked)
    states = {trials[name].state for name in asked}
    assert decision.state != "live" or ("ready" in states and "failed" not in states)
    fleet = [replace(device, holding=Holding("id1", {"id2": trials[device.name]})) for device in fleet]
    assert decide(replace(version(canary=share), canaries=frozenset(asked)), fleet, 1e6).state != "canary"


def test_each_device_runs_the_newest_live_version_that_selects_it():
    north = {"select": {"site": ["north", "east"]}}
    versions = [version(1, "live"), version(2, "live", **north), version(3, "rolled_back"), version(4)]
    assert [target(versions, labels).number for labels in ({}, {"site": "north"})] == [1, 2]
    assert [[v.number for v in to_roll_back(versions, to)] for to in (0, 1, 2)] == [[4], [2, 4], [4]]
    with pytest.raises(BadInput, match="those it can are: 1, 2"):
        to_roll_back(versions, 3)
    with pytest.raises(FedgeError, match="no earlier version"):
        to_roll_back(versions[:1], 0)
    # However many versions the north gets, the others still need the first.
    versions = [version(1, "live"), *(version(number, "live", **north) for number in range(2, 8))]
    assert [v.number for v in to_retire(versions)] == [2]


def test_shares():
    assert [parse_share(text) for text in ("10%", " 2.5 % ", "0.25", "100%")] == [0.1, 0.025, 0.25, 1]
    for text in ("1", "10", "0%", "101%", "-5%", "ten", "", "nan"):
        with pytest.raises(BadInput, match="such as 10%"):
            parse_share(text)
