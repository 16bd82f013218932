import numpy as np
import pytest

from fedge.blob import Blob
from fedge.exchange.norm_limit import HISTORY, NormLimit
from fedge.exchange.reply import Reply
from support.bowls import bowl_run, make_bowls
from support.cohort import packed, unpacked


def replies(norms, samples=None):
    samples = samples or [100] * len(norms)
    return {str(i): Reply(str(i), samples[i], {}, 0, Blob.of(b""), norm) for i, norm in enumerate(norms)}


@pytest.mark.parametrize(
    ("norms", "samples", "recent", "set_aside"),
    [
        pytest.param([1, 1001], None, [], {"1"}, id="two agents"),
        pytest.param([1, 999], None, [], set(), id="large is not exploded"),
        pytest.param([0, 0, 5], None, [], set(), id="agents that did not move are no yardstick"),
        pytest.param([1, 1001], [10, 10**12], [], {"1"}, id="a claim of more data buys nothing"),
        pytest.param([1e7, 1e8], None, [1, 1, 2, 2], {"0", "1"}, id="the whole cohort at once"),
        pytest.param([1e7], None, [1], {"0"}, id="a cohort of one"),
        pytest.param([1e-9, 1], None, [1e-8, 1], set(), id="a site that has converged does not condemn the other"),
    ],
)
def test_what_is_set_aside(norms, samples, recent, set_aside):
    assert NormLimit(1000, recent).find_explosions(replies(norms, samples)).keys() == set_aside


def accepted_in_each_round(norms_by_round):
    limit, found = NormLimit(1000), []
    for norms in norms_by_round:
        exploded = limit.find_explosions(cohort := replies(norms))
        accepted = [reply for agent, reply in cohort.items() if agent not in exploded]
        limit = limit.after(accepted)
        found.append([reply.norm for reply in accepted])
    return found


@pytest.mark.parametrize("honest", [1, 2, 7, 40])
@pytest.mark.parametrize("growth", [1.1, 2, 9])
def test_no_agent_raises_its_own_limit_by_growing(honest, growth):
    accepted = accepted_in_each_round([1] * honest + [growth**number] for number in range(100))
    assert 1000 / growth <= max(map(max, accepted)) <= 1000


def test_a_site_that_goes_on_as_before_is_accepted_while_the_others_converge():
    assert all(len(each) == 3 for each in accepted_in_each_round([0.5**n, 0.5**n, 1] for n in range(60)))


def test_history_is_bounded_and_keeps_each_rounds_largest():
    limit = NormLimit(1000)
    for _ in range(10):
        limit = limit.after(replies(range(1000)).values())
    assert len(limit.recent) == HISTORY and max(limit.recent) == 999


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_cosine_schedule_that_is_given_more_rounds_has_no_honest_update_rejected(tmp_path, is_secure):
    tables = {"train": {"steps": 1, "lr": 0.001, "schedule": "cosine"}, "privacy": {"secure_aggregation": is_secure}}
    run = bowl_run(tmp_path, make_bowls("abc"), rounds=40, agents={"max_norm_ratio": 5}, **tables).play()
    run.job = run.job.model_copy(update={"rounds": 80})
    assert [record["rejected"] for record in run.play(45).records] == [[]] * 45


def test_no_agent_raises_its_own_limit_in_a_secure_sum(tmp_path):
    def grow(reply, start):
        step = 9.0 ** len(run.records) if reply.agent == "d" else 1
        return packed({"weight": unpacked(start)["weight"] + np.float32(min(step, 2000))})

    run = bowl_run(tmp_path, make_bowls("abcd"), rounds=34, tamper=grow, privacy={"secure_aggregation": True})
    assert [record["round"] for record in run.play().records if "d" in record["agents"]] == [1, 2, 3, 4]
