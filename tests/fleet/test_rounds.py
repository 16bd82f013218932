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


def test_nan_is_rejected_by_name_and_the_round_goes_on(trio):
    trio.site("b", step="nan")
    job = trio.finish(trio.submit())
    assert [each["agents"] for each in job["rounds"]] == [["a", "c"]] * 2
    assert job["rounds"][0]["rejected"] == [{"agent": "b", "reason": "bias holds NaN"}]
    assert np.all(trio.weights(job["id"])["weight"] == 2)


def test_an_exploded_update_is_set_aside(trio):
    trio.site("c", step=1e6)
    job = trio.finish(trio.submit())
    assert all("exploded" in each["rejected"][0]["reason"] for each in job["rounds"])
    assert np.all(trio.weights(job["id"])["weight"] == 2)


def test_zero_samples_leave_the_model_unchanged_and_the_job_says_why(trio):
    for name in "abc":
        trio.site(name, samples=0)
    job = trio.finish(trio.submit(), "failed")
    assert "3 tries" in job["reason"] and "zero training samples" in job["reason"]
    assert job["rounds"] == [] and not trio.weights(job["id"])["weight"].any()


def test_a_shape_that_would_broadcast_is_rejected_by_name(trio):
    trio.site("b", shrink=True)
    code = """
    class Job(Adder):
        def train(self, model, data):
            if self.site().get("shrink"):
                model.weight = nn.Parameter(torch.ones(1))
            return super().train(model, data)
    """
    job = trio.finish(trio.submit(code, rounds=1))
    assert job["rounds"][0]["rejected"][0] == {"agent": "b", "reason": "weight has shape (1,), not (1, 4)"}


@pytest.mark.slow
def test_sampling_and_weights_follow_the_seed(trio):
    code = """
    class Job(fedge.Task):
        def model(self):
            return nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 2))

        def dataset(self, path, split):
            return [(torch.randn(3), row % 2) for row in range(20)]
    """
    settings = {"rounds": 8, "agents": {"min": 2, "per_round": 2}}
    # Two at once, sharing the devices, must each come out as if alone.
    first, second = [trio.finish(job) for job in [trio.submit(code, **settings) for _ in range(2)]]
    cohorts = [tuple(each["agents"]) for each in first["rounds"]]
    assert cohorts == [tuple(each["agents"]) for each in second["rounds"]]
    assert {len(cohort) for cohort in cohorts} == {2} and len(set(cohorts)) > 1
    np.testing.assert_equal(trio.weights(first["id"]), trio.weights(second["id"]))
    assert first["rounds"][-1]["sites"].keys() == {"a", "b", "c"}, "the last round is evaluated everywhere"


def test_labels_select_agents_and_the_job_says_what_it_lacks(trio):
    job = trio.submit(agents={"select": {"site": "north"}})
    waiting = trio.until_reason(job, "3 online agents outside [agents] select")
    assert waiting["state"] == "waiting" and "waiting for 2 more agents" in waiting["reason"]
    for name in "ac":
        trio.configure(name, labels={"site": "north"})
    assert trio.finish(job)["rounds"][0]["agents"] == ["a", "c"]


def test_facts_are_pooled_before_the_model_is_built(trio):
    for name, classes in (("a", ["cat"]), ("b", ["dog", "cat"]), ("c", ["owl"])):
        trio.site(name, classes=classes)
    code = """
    class Job(Adder):
        def describe(self, path):
            return {"classes": json.loads((path / "site.json").read_text())["classes"], "sites": 1}

        def dataset(self, path, split):
            assert self.schema == {"classes": ["cat", "dog", "owl"], "sites": 3} and self.local["sites"] == 1
            return super().dataset(path, split)

        def model(self):
            return nn.Linear(2, len(self.schema["classes"]))
    """
    assert trio.weights(trio.finish(trio.submit(code, rounds=1))["id"])["bias"].shape == (3,)


@pytest.mark.slow
def test_a_data_loader_with_two_workers_runs_fifty_rounds(trio):
    code = """
    class Job(fedge.Task):
        def model(self):
            return nn.Linear(3, 2)

        def dataset(self, path, split):
            return [(torch.ones(3), 1)] * 8 if split == "train" else None
    """
    train, agents = {"loader_workers": 2, "batch_size": 4}, {"min": 1, "per_round": 1}
    rounds = trio.finish(trio.submit(code, rounds=50, train=train, agents=agents))["rounds"]
    assert rounds[-1]["metrics"]["train_loss"] < rounds[0]["metrics"]["train_loss"]


def test_grace_closes_a_round_without_the_slow(trio):
    (trio.data("c") / "gate").touch()
    job = trio.finish(trio.submit(rounds=1, agents={"grace": "2s"}))
    (trio.data("c") / "gate").unlink()
    assert job["rounds"][0]["agents"] == ["a", "b"]
    assert job["rounds"][0]["rejected"] == [{"agent": "c", "reason": "too slow for the job's grace or deadline"}]
