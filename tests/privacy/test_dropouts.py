"""The protocol: who may leave when, and what an agent refuses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.privacy import masks, shamir
from fedge.privacy.guard import Guard
from fedge.privacy.party import Party
from fedge.privacy.secure_sum import draw_graph
from fedge.v1.masking_pb2 import Keys, Neighbours, Shares, Survivors
from fedge.worker_messages import Request
from fedge_coordinator.trust.authority import Authority
from support.cohort import Cohort, identity, training, unpacked, update

START = {"w": np.zeros(5, "f4")}
STEPS = ["keys", "shares", "masked", "unmask"]


def cohort_of(folder, agents, silent):
    return Cohort(folder, {f"a{n:02}": update({"w": np.full(5, n + 1, "f4")}, n + 1) for n in range(agents)}, silent)


def assert_is_the_mean_of_its_agents(mean):
    values = np.array([int(agent[1:]) + 1 for agent in mean.agents])
    assert mean.samples == values.sum()
    np.testing.assert_allclose(unpacked(mean.payload)["w"], values @ values / values.sum(), rtol=2e-7)


@pytest.mark.parametrize("step", range(8))
def test_an_agent_may_leave_at_any_step(tmp_path, step):
    cohort = cohort_of(tmp_path, 4, lambda agent, number: agent == "a03" and number >= step)
    (mean,) = cohort.summed(training(START))
    assert cohort.steps() == ["train", *STEPS, *STEPS]
    assert ("a03" in mean.agents) == (step == 7)
    assert_is_the_mean_of_its_agents(mean)


@settings(max_examples=25)
@given(st.integers(3, 9), st.sets(st.tuples(st.integers(0, 8), st.integers(0, 15)), max_size=12))
def test_whoever_misses_whichever_steps_the_mean_is_right(tmp_path_factory, agents, missed):
    cohort = cohort_of(tmp_path_factory.mktemp("sum"), agents, lambda agent, step: (int(agent[1:]), step) in missed)
    (mean,) = cohort.summed(training(START))
    assert len(mean.agents) >= 3
    assert_is_the_mean_of_its_agents(mean)


def test_a_large_cohort_uses_a_sparse_graph_and_survives_a_tenth_leaving(tmp_path):
    cohort = cohort_of(tmp_path, 70, lambda agent, number: agent.endswith("7") and number >= 6)
    (mean,) = cohort.summed(training(START))
    assert len(mean.agents) == 63
    assert_is_the_mean_of_its_agents(mean)
    assert len(Shares.FromString(cohort.seen[2][1][0].payload.read()).by_agent) == 58


@pytest.mark.parametrize("agents", [3, 4, 32, 33, 34, 100, 1000])
def test_the_graph_is_regular_and_mutual(agents):
    graph = draw_graph([str(n) for n in range(agents)])
    assert {len(neighbours) for neighbours in graph.values()} == {masks.degree(agents)}
    assert all(agent in graph[peer] for agent, neighbours in graph.items() for peer in neighbours)


def test_below_the_threshold_no_share_is_asked_for_and_the_keys_are_new(tmp_path):
    cohort = cohort_of(tmp_path, 9, lambda agent, number: agent < "a03" and number == 6)
    (mean,) = cohort.summed(training(START))
    assert cohort.steps() == ["train", *STEPS, *STEPS[:3], "train", *STEPS, *STEPS]
    # The second try goes without those who spoilt the first.
    assert mean.agents == tuple(f"a{n:02}" for n in range(3, 9))
    offers = [
        r.payload.read() for ask, replies in cohort.seen if ask.work.options.get("step") == "keys" for r in replies
    ]
    assert len({key for each in map(Keys.FromString, offers) for key in (each.sealing, each.masking)}) == 2 * 2 * (
        9 + 6
    )


def test_a_wrong_share_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(shamir, "combine", lambda shares: shamir.new_secret())
    with pytest.raises(FedgeError, match=r"in 3 tries.*do not fit"):
        cohort_of(tmp_path, 3, lambda *_: False).summed(training(START))


@given(st.integers(1, 12), st.data())
def test_a_secret_needs_its_threshold(threshold, data):
    secret = shamir.new_secret()
    shares = data.draw(st.permutations(list(enumerate(shamir.split(secret, 12, threshold), start=1))))
    assert shamir.combine(dict(shares[:threshold])) == secret
    assert shamir.combine(dict(shares[: threshold - 1])) != secret


def test_asked_again_an_agent_repeats_itself_and_never_gives_the_other_share(tmp_path):
    cohort = cohort_of(tmp_path, 6, lambda *_: False)
    cohort.summed(training(START))
    (ask, replies), guard = cohort.seen[-1], cohort.guards["a00"]
    assert guard.answer(ask.work.options, ask.work.inputs_of("a00")["letter"], tmp_path / "x") == replies[0].payload
    lie = Blob.of(Survivors(count=5, neighbours=["a01", "a02", "a03", "a04"]).SerializeToString())
    with pytest.raises(FedgeError, match="twice"):
        guard.answer(ask.work.options, lie, tmp_path / "x")
    restarted = Guard(cohort.job.privacy, "a00", lambda: identity("a00"))
    restarted.release(Request("train", 1), training(START).work.inputs["model"], cohort.results["a00"], tmp_path / "x")
    with pytest.raises(FedgeError, match="lost its keys"):
        restarted.answer(ask.work.options, lie, tmp_path / "x")


def parties(names, min_cohort=3):
    made = {name: Party("sum", name, min_cohort, identity(name)) for name in names}
    return made, {name: Keys.FromString(party.keys()) for name, party in made.items()}


def neighbours(offers, agent, cohort=None):
    others = {name: offer for name, offer in offers.items() if name != agent}
    return Neighbours(cohort=cohort or len(offers), keys=others).SerializeToString()


@pytest.mark.parametrize(
    "forged",
    [
        lambda: Party("an earlier sum", "c", 3, identity("c")),
        lambda: Party("sum", "c", 3, identity("b")),
        lambda: Party("sum", "c", 3, identity("c", "admin")),
        lambda: Party("sum", "c", 3, identity("c", authority=Authority.create())),
        lambda: Party("sum", "c", 3, replace(identity("c"), key=identity("b").key)),
        lambda: Party("sum", "c", 3, None),
    ],
)
def test_keys_must_be_signed_for_this_sum_by_that_agent(forged):
    made, offers = parties("abc")
    with pytest.raises(FedgeError, match="from c are not signed"):
        made["a"].shares(neighbours(offers | {"c": Keys.FromString(forged().keys())}, "a"))


@pytest.mark.parametrize(
    ("names", "claimed", "least", "words"),
    [("ab", 2, 3, "minimum is 3"), ("abcd", 4, 5, "minimum is 5"), ("abc", 9, 5, "8 neighbours")],
)
def test_an_agent_refuses_a_small_cohort(names, claimed, least, words):
    made, offers = parties(names, least)
    with pytest.raises(FedgeError, match=words):
        made["a"].shares(neighbours(offers, "a", claimed))


@pytest.mark.parametrize(("least", "left", "words"), [(3, "bcd", "too few of its neighbours"), (6, "bcde", "minimum")])
def test_an_agent_reveals_nothing_if_too_few_are_said_to_be_left(least, left, words):
    made, offers = parties("abcdef", least)
    sealed = {name: Shares.FromString(party.shares(neighbours(offers, name))).by_agent for name, party in made.items()}
    made["a"].masked(Shares(by_agent={name: sealed[name]["a"] for name in "bcdef"}).SerializeToString(), [])
    with pytest.raises(FedgeError, match=words):
        made["a"].unmask(Survivors(count=6, neighbours=left).SerializeToString())
