"""Noise, clipping and sampling as they are measured, and epsilon against Opacus."""

import json

import numpy as np
import pytest
from scipy import stats

from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.exchange.reply import Reply
from fedge.settings.privacy import Demands, Privacy
from fedge.tensors.model import Model
from fedge.worker_messages import Request
from fedge_coordinator.rounds.privacy import budget, central_dp
from fedge_coordinator.rounds.privacy.budget import Spend
from fedge_coordinator.rounds.privacy.protection import Protection
from support.cohort import Cohort, packed, training, unpacked, update
from support.driver import job_with

SIZE = 200_000
START = {"w": np.full(SIZE, 0.5, "f4"), "buffer.mask": np.array([-np.inf, 1], "f4")}
either_way = pytest.mark.parametrize("secure", [False, True])


def protected(folder, changes, privacy, start=START, **tables):
    results = {
        f"a{n:02}": update(start | {"w": (start["w"] + change).astype(start["w"].dtype)}, 10**n, loss=3)
        for n, change in enumerate(changes)
    }
    cohort = Cohort(folder, results, job=job_with(privacy=privacy, **tables))
    protection = Protection(cohort.job, cohort.new_file)
    protection.adopt(protection.settle(results, Model.of(packed(start))))
    return cohort, protection, lambda: cohort.carry_out(lambda: protection.exchange(training(start)))[0]


def change_in(reply, start=START):
    return unpacked(reply.payload)["w"].astype("f8") - start["w"].astype("f8")


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(central_dp, "gaussian", np.zeros)


@either_way
def test_the_noise_has_its_scale_and_never_repeats(tmp_path, secure):
    *_, play = protected(tmp_path, [0] * 4, {"noise": 1.5, "clip": 0.2, "secure_aggregation": secure})
    first, second = play(), play()
    assert change_in(first).std() == pytest.approx(1.5 * 0.2 / 4, rel=0.01)
    assert stats.kstest(change_in(first) / (1.5 * 0.2 / 4), "norm").pvalue > 1e-9
    assert abs(np.corrcoef(change_in(first), change_in(second))[0, 1]) < 0.02
    np.testing.assert_array_equal(unpacked(first.payload)["buffer.mask"], START["buffer.mask"])
    assert (first.samples, first.metrics) == (1, {})


@either_way
@pytest.mark.parametrize("size", [1e-5, 0.01, 1e20])
def test_one_agent_moves_the_sum_by_the_clip_at_most(tmp_path, no_noise, secure, size):
    start = {"w": np.zeros(SIZE, "f4")}
    own = np.random.default_rng(0).normal(size=SIZE) * size
    cohort, _, play = protected(tmp_path, [0, 0, own], {"noise": 1, "clip": 2, "secure_aggregation": secure}, start)
    moved = np.linalg.norm(change_in(play(), start)) * 3
    assert moved <= 2
    assert moved == pytest.approx(min(2, np.linalg.norm(own)), rel=1e-3)
    if not secure:
        sent = cohort.seen[0][1][2]
        assert np.linalg.norm(change_in(sent, start)) <= 2
        assert (sent.samples, sent.metrics, sent.seconds) == (1, {}, 0)


def test_the_coordinator_clips_an_agent_that_did_not(tmp_path, no_noise):
    cohort, _, play = protected(tmp_path, [0, 5], {"noise": 1})
    cohort.guards["a01"].release = lambda request, model, reply, path: reply
    assert 0.999 < np.linalg.norm(change_in(play())) * 2 <= 1


def test_samples_are_poisson_and_the_denominator_is_fixed(tmp_path, no_noise):
    start = {"w": np.zeros(1, "f4")}
    cohort, _, play = protected(tmp_path, [0.5] * 10, {"noise": 1}, start, agents={"per_round": 2})
    sizes = []
    for _ in range(1500):
        cohort.exchanges.clear()
        cohort.seen.clear()
        sizes.append(len((mean := play()).agents))
        assert len(cohort.seen) == 1
        assert change_in(mean, start) == pytest.approx(0.5 * sizes[-1] / 2)
    observed, expected = np.bincount(np.minimum(sizes, 5)), stats.binom(10, 0.2)
    assert stats.chisquare(observed, 1500 * np.append(expected.pmf(range(5)), expected.sf(4))).pvalue > 1e-9


def test_sampling_is_credited_only_where_it_is_secret_and_unconditioned(tmp_path):
    for secure, sampling in ((False, 0.3), (True, 1)):
        privacy = {"epsilon": 4, "secure_aggregation": secure}
        _, protection, _ = protected(tmp_path, [0] * 10, privacy, agents={"per_round": 3})
        assert protection.statement(3)["sampling"] == sampling
        assert 3.99 < protection.statement(3)["epsilon"] <= 4
        assert not protection.exhausted(3)
        assert "budget is spent" in protection.exhausted(4)


def test_epsilon_agrees_with_opacus():
    from opacus.accountants import PRVAccountant, RDPAccountant

    for history in ([(1.0, 0.1, 100)], [(5.0, 1.0, 20)], [(0.8, 0.01, 1000)], [(1.2, 0.05, 50), (3.0, 0.5, 10)]):
        ours, renyi, tight = budget.epsilon([Spend(*each) for each in history], 1e-5), RDPAccountant(), PRVAccountant()
        renyi.history = tight.history = history
        assert ours == pytest.approx(renyi.get_epsilon(1e-5), rel=0.01)
        assert tight.get_epsilon(1e-5, eps_error=0.05) <= ours


def test_the_noise_is_found_after_what_earlier_jobs_spent():
    earlier = [Spend(8, 1, 10)]
    assert budget.least_noise(3, 1e-6, 1, 10, earlier) > budget.least_noise(3, 1e-6, 1, 10, [])
    with pytest.raises(FedgeError, match=r"no room.*have spent 1\.8"):
        budget.least_noise(1, 1e-6, 1, 10, earlier)


def test_statistics_of_the_data_do_not_escape(tmp_path):
    cohort, protection, play = protected(tmp_path, [0, 0], {"noise": 1})
    with pytest.raises(FedgeError, match=r"bn\.running_mean is a statistic"):
        protection.settle("ab", Model.of(packed({"buffer.bn.running_mean": np.zeros(1, "f4")})))
    cohort.results["a00"] = update(START | {"buffer.mask": np.array([-np.inf, 2], "f4")})
    with pytest.raises(FedgeError, match=r"buffer\.mask is a statistic"):
        play()
    with pytest.raises(FedgeError, match="does not evaluate"):
        cohort.guards["a00"].release(Request("evaluate", 1), None, cohort.results["a00"], tmp_path / "x")
    cohort.results["a00"] = Reply("", 9, {}, 0, Blob.of(json.dumps({"facts": {"rows": 9}, "input": None}).encode()))
    with pytest.raises(FedgeError, match="public_facts"):
        cohort.guards["a00"].release(Request("describe"), None, cohort.results["a00"], tmp_path / "x")


SECURE, NOISY = {"privacy": {"secure_aggregation": True}}, {"privacy": {"epsilon": 3}}
TREES = {"task": "table", "params": {"label": "y"}, "method": {"name": "trees"}}


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        *(
            (mode | {"method": {"name": name}}, f"{name} needs each agent's own update")
            for mode in (SECURE, NOISY)
            for name in ("median", "trimmed_mean", "multi_krum", "gossip", "fedbuff", "fedreid")
        ),
        (NOISY | {"method": {"name": "scaffold"}}, "pull scaffold's controls apart"),
        (SECURE | {"method": {"name": "fedprox+median"}}, "needs each agent's own update"),
        (SECURE | {"method": {"max_share": 0.5}}, "max_share"),
        (SECURE | {"agents": {"per_round": 2}}, "needs 3 agents"),
        (SECURE | {"transfer": {"compression": "fedpaq"}}, "only downloads"),
        (NOISY | TREES, "not trees"),
        (NOISY | {"task": "images"}, "public_facts"),
        (NOISY | {"evaluate": {"metric": "accuracy"}}, "withholds all metrics"),
        (NOISY | {"method": {"weighting": "samples"}}, "weighs all agents alike"),
        (NOISY | {"agents": {"per_round": 5, "grace": 1}}, "deadline"),
        ({"privacy": {"clip": 1}}, "clip needs epsilon or noise"),
        ({"privacy": {"min_cohort": 4}}, "needs secure_aggregation"),
        ({"privacy": {"epsilon": 1, "delta": 0.5}}, "delta"),
        ({"secure_aggregation": True}, r"belongs under \[privacy\]"),
    ],
)
def test_what_cannot_be_private_is_refused_at_submit(tables, words):
    with pytest.raises(BadInput, match=words):
        job_with(**tables)


@pytest.mark.parametrize(
    ("demands", "refused", "accepted"),
    [
        ({"secure_aggregation": True}, {"epsilon": 1}, {"secure_aggregation": True}),
        ({"min_cohort": 5}, {"secure_aggregation": True}, {"secure_aggregation": True, "min_cohort": 5}),
        ({"max_epsilon": 2}, {"epsilon": 2.1}, {"epsilon": 2}),
        ({"max_epsilon": 2}, {"noise": 50}, {"noise": 50, "epsilon": 1}),
        ({"max_epsilon": 2}, {"epsilon": 1, "public_facts": True}, {"epsilon": 1}),
    ],
)
def test_an_owners_demands(demands, refused, accepted):
    assert "its owner" in Demands(**demands).refusal(Privacy(**refused))
    assert Demands(**demands).refusal(Privacy(**accepted)) is None
