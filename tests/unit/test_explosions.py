import pytest

from fedge.blob import Blob
from fedge.methods.exchange import Reply
from fedge_coordinator.rounds.explosions import HISTORY, find_explosions, remember


def replies(norms, samples=None):
    samples = samples or [100] * len(norms)
    return {str(i): Reply(str(i), samples[i], {}, 0, Blob.of(b""), norm) for i, norm in enumerate(norms)}


@pytest.mark.parametrize(
    ("norms", "samples", "recent", "set_aside"),
    [
        pytest.param([1, 1001], None, [], {"1"}, id="two agents"),
        pytest.param([1, 999], None, [], set(), id="large is not exploded"),
        pytest.param([0, 0, 5], None, [], set(), id="agents that did not move are no yardstick"),
        pytest.param([1, 20_000], [10, 100_000], [], set(), id="an honest site with far more data"),
        pytest.param([1, 1e9], [10, 100_000], [], {"1"}, id="even that site can explode"),
        pytest.param([1e7, 1e8], None, [1, 1, 2, 2], {"0", "1"}, id="the whole cohort at once"),
        pytest.param([1e7], None, [1], {"0"}, id="a cohort of one"),
        pytest.param([1e-9, 1], None, [1e-8, 1], set(), id="a site that has converged does not condemn the other"),
    ],
)
def test_what_is_set_aside(norms, samples, recent, set_aside):
    assert find_explosions(replies(norms, samples), recent, 1000).keys() == set_aside


def test_history_is_bounded_and_keeps_each_rounds_largest():
    recent = []
    for _ in range(10):
        recent = remember(recent, list(replies(range(1000)).values()))
    assert len(recent) == HISTORY and max(recent) == 999
