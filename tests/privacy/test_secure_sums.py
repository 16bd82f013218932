"""What the coordinator gets is what it would have worked out from the replies in the clear."""

import json
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedge import facts, scores
from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.named_sums import Descriptions, Scores
from fedge.exchange.reply import Reply
from fedge.exchange.want import WholeNumbers
from fedge.exchange.work import MASKING
from fedge.privacy import sparse
from fedge.tensors import whole_numbers
from fedge_coordinator.rounds.pooling import pool_evaluations
from support.cohort import Cohort, asking, training, unpacked, update


def assert_within_the_stated_error(mean, start, updates):
    """(agents x 2^-31 + 2^-22) of the mean largest change, and then the rounding to float32."""
    weights = np.array([each.samples for each in updates], np.float64)
    for name, before in start.items():
        values = np.array([unpacked(each.payload)[name] for each in updates], np.float64)
        exact = np.average(values, axis=0, weights=weights)
        largest = np.average(np.abs(values - before).reshape(len(values), -1).max(axis=1), weights=weights)
        allowed = (len(updates) * 2.0**-31 + 2.0**-22) * largest + np.abs(exact) * 2.0**-24
        assert (np.abs(unpacked(mean.payload)[name] - exact) <= allowed).all(), name


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(3, 7), st.lists(st.integers(-25, 30), min_size=1, max_size=4))
def test_the_mean_is_within_the_stated_error_at_any_scale(tmp_path_factory, seed, agents, powers):
    random = np.random.default_rng(seed)
    start = {f"t{n}": (random.normal(size=n * 70_000 + 1) * 10.0**p).astype("f4") for n, p in enumerate(powers)}
    results = {
        f"a{agent}": update(
            {name: (values * random.normal(size=values.shape)).astype("f4") for name, values in start.items()},
            int(random.integers(1, 10**6)),
        )
        for agent in range(agents)
    }
    (mean,) = Cohort(tmp_path_factory.mktemp("sum"), results).summed(training(start))
    assert_within_the_stated_error(mean, start, results.values())
    assert mean.samples == sum(each.samples for each in results.values())


@pytest.mark.parametrize("edge", [1 - 2**-24, 1, 1 - 2**-13, 3e38])
def test_ten_large_sites_at_the_edge_of_the_range_do_not_overflow(tmp_path, edge):
    start, values = {"w": np.zeros(4, "f4")}, np.array([edge, -edge, edge / 3, 0], "f4")
    # With 2^16 samples each, sixteen of them reach a power of two exactly.
    for agents, samples in ((10, 60_000), (16, 2**16)):
        results = {f"a{agent}": update({"w": values}, samples) for agent in range(agents)}
        assert_within_the_stated_error(*Cohort(tmp_path, results).summed(training(start)), start, results.values())


def test_nothing_is_clipped(tmp_path):
    results = {f"a{value}": update({"w": np.full(3, value, "f4")}, loss=value) for value in (0.5, 1, 20)}
    (mean,) = Cohort(tmp_path, results).summed(training({"w": np.zeros(3, "f4")}))
    assert (unpacked(mean.payload)["w"] == np.float32(21.5 / 3)).all()
    assert mean.metrics == {"loss": 21.5 / 3}


def test_an_agent_refuses_a_range_that_it_would_have_to_clip_to(tmp_path, monkeypatch):
    monkeypatch.setattr("fedge.privacy.changes.Units.pack", lambda units: [-40])
    results = {agent: update({"w": np.ones(3, "f4")}) for agent in "abc"}
    with pytest.raises(FedgeError, match="will not clip"):
        Cohort(tmp_path, results).summed(training({"w": np.zeros(3, "f4")}))


def test_every_dtype_keeps_its_shape_and_its_exact_values(tmp_path):
    def model(step):
        return {
            "brain": np.full((2, 2), step, ml_dtypes.bfloat16),
            "half": np.full(3, step, "f2"),
            "double": np.array([1e-9 * step, 1e9]),
            "empty": np.zeros((0, 3), "f4"),
            "frozen": np.arange(200_000, dtype="f4"),
            "buffer.count": np.array(2**60 + step),
            "buffer.flags": np.array([step > 1, True, step > 5]),
            "buffer.mask": np.array([-np.inf, step], "f4"),
            "buffer.variance": np.array([1e-9 * step, 1e6 * step], "f4"),
        }

    cohort = Cohort(tmp_path, {f"a{step}": update(model(step)) for step in (1, 2, 6)})
    (mean,) = cohort.summed(training(model(0)))
    for name, expected in model(3).items():
        found = unpacked(mean.payload)[name]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        if found.dtype in ("f4", "f8"):
            np.testing.assert_allclose(found, expected, rtol=1e-3 if name == "buffer.variance" else 1e-12)
        else:
            assert found.tobytes() == expected.tobytes(), name


def test_equal_weighting_ignores_sample_counts(tmp_path):
    results = {f"a{n}": update({"w": np.full(1, n, "f4")}, 10**n) for n in (1, 2, 6)}
    (mean,) = Cohort(tmp_path, results).summed(training({"w": np.zeros(1, "f4")}, by_samples=False))
    assert unpacked(mean.payload)["w"] == 3


def test_the_coordinator_sees_nothing_but_noise(tmp_path):
    results = {agent: update({"w": np.ones(50_000, "f4")}, 4321, secret_metric=0.25) for agent in "abc"}
    cohort = Cohort(tmp_path, results)
    cohort.summed(training({"w": np.zeros(50_000, "f4")}))
    for ask, replies in cohort.seen:
        assert all(each.samples <= 1 and not each.metrics for each in replies)
        assert all(b"secret" not in each.payload.read() for each in replies)
        assert ask.work.kind == MASKING or not any(each.payload.size for each in replies)
    one, other, third = (np.frombuffer(each.payload.read(), np.uint32) for each in cohort.seen[-2][1])
    # Even all three together, until the shares take their own masks off.
    for seen in (one, one + other, one - other, one + other + third):
        counts = np.bincount(seen.view(np.uint8), minlength=256)
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 420


def test_an_agent_checks_its_own_update(tmp_path):
    start = {"w": np.zeros(2, "f4"), "v": np.zeros(2, "f4")}
    results = {f"a{n}": update(start | {"w": np.full(2, n, "f4")}, n) for n in (1, 2, 3)}
    cohort = Cohort(tmp_path, results | {"bad": update(start | {"v": np.full(2, np.nan, "f4")})})
    assert cohort.summed(training(start))[0].agents == tuple(results)
    assert cohort.seen[0][1].faults == {"bad": "v holds NaN"}
    exploded = results | {"bad": update(start | {"v": np.full(2, 1e12, "f4")})}
    # Against earlier rounds, and in the first round against the others.
    for recent in ([1], []):
        (mean,) = Cohort(tmp_path, exploded).summed(training(start, recent))
        assert mean.agents == tuple(results)
        assert_within_the_stated_error(mean, start, results.values())


def test_whole_numbers_sum_exactly_or_not_at_all(tmp_path):
    vectors = np.random.default_rng(0).integers(-(2**60), 2**60, (4, 999))
    results = {f"a{n}": Reply("", 5, {}, 0, Blob.of(whole_numbers.pack(each))) for n, each in enumerate(vectors)}
    (total,) = Cohort(tmp_path, results).summed(asking("train", WholeNumbers.of(999)))
    np.testing.assert_array_equal(whole_numbers.unpack(total.payload.read(), 999), vectors.sum(axis=0))
    results = {f"a{n}": Reply("", 5, {}, 0, Blob.of(whole_numbers.pack(each * 4))) for n, each in enumerate(vectors)}
    with pytest.raises(FedgeError, match="too large"):
        Cohort(tmp_path, results).summed(asking("train", WholeNumbers.of(999)))


def evaluation(statistics, samples, **own):
    found = {name: value for name, value in scores.metrics(statistics).items() if value is not None}
    return Reply("", samples, found | own, 0, Blob.of(scores.encode(statistics)))


@pytest.mark.parametrize("kind", ["two classes", "many classes", "numbers", "its own accuracy"])
def test_evaluation_is_that_of_the_pooled_data(tmp_path, kind):
    random, results = np.random.default_rng(1), {}
    for site, rows in enumerate((40, 900, 3000)):
        labels = random.integers(0, 50 if kind == "many classes" else 1 + bool(site), rows)
        margins = random.normal(labels - 0.5)
        if kind == "numbers":
            statistics = scores.of_numbers(margins[:, None] * 1e8, labels[:, None] * 1e8)
        else:
            statistics = scores.of_classes(
                np.rint(margins + 0.5).clip(0, labels.max() or 1).astype(int),
                labels,
                None if kind == "many classes" else margins,
            )
        own = {"accuracy": 0.1 * site} if kind == "its own accuracy" else {}
        results[f"a{site}"] = evaluation(statistics, rows, loss=site + 0.5, odd=math.inf if site else 1, **own)
    plain = pool_evaluations(list(results.values()))
    nothing = {"none": Reply("", 0, {}, 0, Blob.of(b""))}
    summed, without = Cohort(tmp_path, results | nothing).summed(asking("evaluate", Scores()))
    assert (without.agent, without.samples, summed.agents) == ("none", 0, tuple(results))
    found = pool_evaluations([summed])
    assert found.keys() == plain.keys()
    assert found.pop("odd") is plain.pop("odd") is None
    for name, value in plain.items():
        assert found[name] == pytest.approx(value, rel=1e-9, abs=1e-3 * (name in ("auc", "ks"))), name


def test_the_scores_of_too_few_agents_are_withheld(tmp_path):
    results = {agent: Reply("", int(agent != "c"), {"loss": 1}, 0, Blob.of(b"")) for agent in "abc"}
    cohort = Cohort(tmp_path, results)
    replies = cohort.summed(asking("evaluate", Scores()))
    assert (replies.withheld, [each.agent for each in replies], cohort.steps()) == (2, ["c"], ["evaluate"])


def described(cohort_folder, descriptions):
    results = {
        agent: Reply("", 0, {}, 0, Blob.of(json.dumps({"facts": facts.encode(own), "input": [agent < "c"]}).encode()))
        for agent, own in descriptions.items()
    }
    cohort = Cohort(cohort_folder, results)
    return json.loads(cohort.summed(asking("describe", Descriptions()))[0].payload.read()), cohort


def test_facts_pool_as_they_do_in_the_clear_and_no_name_is_tied_to_a_site(tmp_path):
    descriptions = {
        agent: {
            "kinds": facts.Alike("column", {"z": "text", "a": None if n else "numeric"}, "mend it"),
            "classes": {f"diagnosis-{agent}", "é" * 150, "common"},
            "numbers": {n, 10},
            "rows": 10**n,
            "share": 0.25 * n or 1,
            "sums": np.array([[1.5, -2e30], [n, 2.0**-60]]),
            "counts": np.arange(3) * n,
            "nested": {"$odd": {f"word-{k}": n + k for k in range(200 * n)}, "none": None, "set": set()},
            "unit": "kg",
            "flag": True,
            "sometimes": {"x": 1} if n else None,
        }
        for n, agent in enumerate("abc")
    }
    found, cohort = described(tmp_path, descriptions)
    assert found == {"facts": facts.pool({a: facts.encode(d) for a, d in descriptions.items()}), "input": [True]}
    assert list(facts.decode(found["facts"])["kinds"]) == ["z", "a"]
    assert type(found["facts"]["rows"]) is int
    assert not any(b"diagnosis" in reply.payload.read() for _, replies in cohort.seen for reply in replies)


@pytest.mark.parametrize(
    ("odd_one", "words"),
    [
        ({"unit": "lb"}, r"\['unit'\] cannot be pooled"),
        ({"sums": np.ones(3)}, r"\['sums'\] cannot be pooled"),
        ({"kinds": facts.Alike("column", {"age": "text"}, "mend it")}, r"'age' is numeric at .*2 sites.* text at"),
    ],
)
def test_facts_that_disagree_are_named(tmp_path, odd_one, words):
    usual = {"unit": "kg", "sums": np.ones(2), "kinds": facts.Alike("column", {"age": "numeric"}, "mend it")}
    with pytest.raises(FedgeError, match=words):
        described(tmp_path, {"a": usual, "b": usual, "c": usual | odd_one})


names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=60)


@settings(max_examples=40)
@given(st.lists(st.dictionaries(names, st.integers(-(2**140), 2**140), max_size=20), min_size=1, max_size=5))
def test_tables_add_up_exactly_or_say_that_they_are_too_small(tables):
    expected = {name: Fraction(sum(each.get(name, 0) for each in tables)) for table in tables for name in table}
    roomy = sparse.cells_for(sparse.count_entries(expected))
    for cells in (8, roomy):
        found = sparse.decode(sum(sparse.encode(table, cells, "salt") for table in tables), "salt")
        assert found == expected or (found is None and cells < roomy)
