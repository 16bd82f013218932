"""What holds however the rows are divided, and whatever is lost on the way."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.exchange.reply import Reply
from fedge.exchange.want import WholeNumbers
from fedge.job import parse_job
from fedge.tensors import whole_numbers
from fedge.trees import binned
from fedge.trees.bins import Bins
from support.damage import damaged
from support.trees import Run, make_rows, write_job, write_rows


def continuous_rows(objective):
    inputs, labels = make_rows(objective)
    inputs[:, :3] += np.random.default_rng(0).normal(0, 0.1, (len(inputs), 3))
    return inputs, labels


def is_level(work, number, depth):
    """Of a tree that is full so far."""
    return work.round == number and "level" in work.inputs and work.inputs["level"].size == 32 * (2 ** (depth + 1) - 1)


@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softprob", "reg:squarederror"])
def test_the_model_is_the_same_however_the_rows_are_divided(tmp_path, objective):
    inputs, labels = continuous_rows(objective)
    order, job = inputs[:, 1].argsort(), {"rounds": 3, "method": {"max_bin": 32}}
    divided = Run(tmp_path, inputs[order], labels[order], cuts=(2, 50, 700), **job)
    assert divided.model.digest == Run(tmp_path, inputs, labels, cuts=(), **job).model.digest


@pytest.mark.parametrize("sum_bits", [28, 38], ids=["shared", "apart"])
def test_the_model_is_the_same_however_the_work_is_cut_up(tmp_path, monkeypatch, sum_bits):
    monkeypatch.setattr("fedge.trees.objective._SUM_BITS", sum_bits)
    inputs, labels = continuous_rows("multi:softprob")
    whole = Run(tmp_path, inputs, labels, rounds=2)
    small = {"site.SHARD_ROWS": 300, "binned._ROWS_AT_A_TIME": 64, "binned._COLUMNS_AT_A_TIME": 2}
    small |= {"splits._SLOTS_AT_A_TIME": 1, "binned._ROWS_IN_A_RUN": 16, "binned._stretch_of": binned._Stretch}
    monkeypatch.setattr("fedge.tensors.whole_numbers._PIECE", 5000)
    for name, value in small.items():
        monkeypatch.setattr(f"fedge.trees.{name}", value)
    assert Run(tmp_path, inputs, labels, rounds=2).model.digest == whole.model.digest


@settings(max_examples=25)
@given(st.lists(st.floats(width=32, allow_infinity=False), min_size=6, max_size=60), st.integers(2, 24))
def test_few_values_get_a_bin_each_and_many_share_them(tmp_path_factory, values, max_bin):
    inputs = np.float32([1, *values])[:, None].clip(-3e38, 3e38)
    job = {"rounds": 1, "params": {"categorical": []}, "method": {"max_bin": max_bin, "max_depth": 1}}
    run = Run(tmp_path_factory.mktemp("bins"), inputs, np.arange(len(inputs)) % 2, cuts=(3,), **job)
    (edges,) = Bins.read(run.blobs()["state.bins"].read(), 1).edges
    distinct = np.unique(inputs[~np.isnan(inputs)])
    if len(distinct) < max_bin:
        assert edges.tolist() == distinct[1:].tolist()
    assert len(edges) < max_bin
    assert np.unique(edges.searchsorted(distinct, side="right")).tolist() == list(range(len(edges) + 1))


def test_bins_are_even_and_a_cell_takes_one_byte(tmp_path):
    inputs = np.random.default_rng(0).lognormal(0, 4, (8000, 2)).astype(np.float32)
    inputs[::10, 1] = np.nan
    run = Run(tmp_path, inputs, inputs[:, 0] > 1, rounds=1, params={"categorical": []})
    codes = Bins.read(run.blobs()["state.bins"].read(), 2).encode(inputs)
    counts = np.bincount(codes[:, 0])
    assert codes.itemsize == 1 and len(counts) == 256 and counts.min() >= 22 and counts.max() <= 40
    assert np.array_equal(codes[:, 1] == 255, np.isnan(inputs[:, 1]))


def test_a_worker_may_be_restarted_before_any_exchange(tmp_path):
    inputs, labels = continuous_rows("multi:softprob")
    job = {"rounds": 5, "method": {"max_depth": 3}, "params": {"holdout": 0.2}}
    restarted = Run(tmp_path, inputs, labels, driving={"before": lambda run, ask: run.runners.pop("s0", None)}, **job)
    steady = Run(tmp_path, inputs, labels, **job)
    assert restarted.model.digest == steady.model.digest
    assert restarted.commits[-1].metrics == steady.commits[-1].metrics


def test_a_worker_may_be_asked_again_about_any_earlier_level(tmp_path):
    run = Run(tmp_path, *continuous_rows("binary:logistic"), rounds=3, method={"max_depth": 3})
    asks = [ask for ask in run.asks if ask.work.kind == "train"]
    forwards = [run.exchange(ask)[0].payload.read() for ask in asks]
    assert [run.exchange(ask)[0].payload.read() for ask in reversed(asks)] == forwards[::-1]


def test_a_site_that_is_lost_in_mid_tree_leaves_no_trace_in_it(tmp_path):
    inputs, labels = make_rows("reg:squarederror")

    def lose(agent, work):
        return 10.1 * (agent == "s2" and is_level(work, 2, 2))

    run = Run(tmp_path, inputs, labels, cuts=(200, 600), rounds=3, driving={"outage": lose})
    assert [len(commit.updates) for commit in run.commits[1:]] == [3, 2, 3]
    assert [tree["cover"][tree["left"] == 0].sum() for tree in run.forest.trees()] == [900, 600, 900]


def test_a_tree_starts_again_if_a_sites_rows_change_under_it(tmp_path):
    inputs, labels = make_rows("reg:squarederror")

    def change(run, ask):
        if is_level(ask.work, 2, 2) and not ask.work.options["try"]:
            write_rows(run.paths["s0"], inputs[:100], labels[:100])
            del run.runners["s0"]

    run = Run(tmp_path, inputs, labels, rounds=2, driving={"before": change})
    assert [tree["cover"][tree["left"] == 0].sum() for tree in run.forest.trees()] == [900, 800]


def test_each_tree_is_sent_only_a_few_times(tmp_path):
    run = Run(tmp_path, *make_rows("binary:logistic", 200), cuts=(), rounds=70, method={"max_depth": 1})
    chunks = {blob.digest: blob.size for ask in run.asks for name, blob in ask.work.inputs.items() if "trees" in name}
    assert sum(chunks.values()) < 8 * run.forest.nodes.nbytes


def test_a_warm_start_goes_on_where_the_job_ended(tmp_path):
    inputs, labels = continuous_rows("multi:softprob")
    resumed = Run(tmp_path, inputs, labels, rounds=2, weights=Run(tmp_path, inputs, labels, rounds=2).model)
    assert resumed.model.digest == Run(tmp_path, inputs, labels, rounds=4).model.digest


def test_a_warm_start_follows_columns_and_categories_by_name(tmp_path):
    inputs, labels = continuous_rows("binary:logistic")
    first = Run(tmp_path, inputs, labels)
    # Category 0 is gone, so all the others move down, and 9 is new.
    changed = np.where((inputs == 0) & (np.arange(5) == 4), 9, inputs)
    features = ["x4", "x3", "x2", "x1", "x0"]
    second = Run(tmp_path, changed, labels, rounds=1, weights=first.model, params={"features": features})
    carried = type(first.forest).read(second.blobs(0)["model"].read())
    expected = first.forest.margins(np.where(changed == 9, np.nan, changed))
    np.testing.assert_array_equal(carried.margins((changed - np.float32([0, 0, 0, 0, 1]))[:, ::-1]), expected)
    for words, job in {
        "split on the numeric column 'x0'": {"params": {"ignore": ["x0"]}},
        "are for binary:logistic with the classes 0, 1, and this": {"method": {"objective": "reg:squarederror"}},
        "brings its own base_score": {"method": {"base_score": 0.5}},
    }.items():
        with pytest.raises(FedgeError, match=words):
            Run(tmp_path, inputs, labels, weights=first.model, **job)
    with pytest.raises(FedgeError, match="are not fedge's trees"):
        Run(tmp_path, inputs, labels, weights=Blob.of(first.model.read()[:-1]))


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"method": {"colsample_bylevel": 0.5}}, "unknown key 'colsample_bylevel'"),
        ({"method": {"n_estimators": 5}}, "n_estimators here; set rounds"),
        ({"method": {"eta": 0.1, "learning_rate": 0.1}}, "another name for eta"),
        ({"method": {"objective": "rank:ndcg"}}, "objective: should be 'binary:logistic'"),
        ({"method": {"objective": "reg:squarederror", "scale_pos_weight": 2}}, "scale_pos_weight is for binary"),
        ({"method": {"objective": "reg:squarederror"}, "params": {"positive": [1]}}, "is a regression"),
        ({"train": {"lr": 0.1}}, r"no use for \[train\] lr"),
        ({"params": {"hidden": [4]}}, r"no use for \[params\] hidden"),
        ({"model": {"private": ["a"]}}, r"no use for \[model\] private"),
        ({"agents": {"max_norm_ratio": 5}}, r"no use for \[agents\] max_norm_ratio"),
        ({"transfer": {"compression": "float16"}}, r"no use for \[transfer\] compression"),
        ({"task": "images"}, "trees need task = 'table'"),
    ],
)
def test_what_trees_would_ignore_is_refused_by_name(tmp_path, job, words):
    with pytest.raises(BadInput, match=words):
        parse_job((write_job(tmp_path / "job", **job) / "job.toml").read_bytes())


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ({"objective": "binary:logistic"}, "expects 2 classes, and the column 'y' has 3"),
        ({"scale_pos_weight": 2}, "the objective is multi:softprob"),
        ({"max_depth": 16, "max_bin": 4096}, "lower max_depth or max_bin"),
    ],
)
def test_what_does_not_suit_the_data_fails_before_any_tree(tmp_path, method, words):
    inputs, labels = make_rows("multi:softprob", 3000)
    inputs[:, :2] = np.random.default_rng(0).random((3000, 2))
    with pytest.raises(FedgeError, match=words):
        Run(tmp_path, inputs, labels, method=method)


def test_a_histogram_that_no_rows_could_give_is_rejected(tmp_path):
    run = Run(tmp_path, *make_rows("binary:logistic"), rounds=1, transfer={"compression": "auto"})
    ask = next(ask for ask in run.asks if is_level(ask.work, 1, 0))
    size = 2 * Bins.read(ask.work.inputs["bins"].read(), 5).slots
    values = whole_numbers.unpack(run.exchange(ask)[0].payload.read(), size)
    for wrong in (values[1:], -values, values + (np.arange(size) == 3)):
        with pytest.raises(FedgeError, match="its sums cannot"):
            ask.want.check(Reply("s0", 1, {}, 0, Blob.of(whole_numbers.pack(wrong))))


@pytest.mark.parametrize("checked", ["ab", "abc", "aab", "b"])
def test_only_the_replies_that_count_are_in_the_sum(checked):
    replies = {
        name: Reply(name, 1, {}, 0, Blob.of(whole_numbers.pack(np.array([10**at])))) for at, name in enumerate("abc")
    }
    want = WholeNumbers.of(1)
    for name in checked:
        want.check(replies[name])
    total = want.add([replies["a"], replies["b"]])
    want.check(replies["c"])
    assert total.tolist() == [11]


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-(2**24), 2**24), min_size=1))
def test_sums_travel_exactly(values):
    packed = whole_numbers.pack(np.array(values))
    assert whole_numbers.unpack(packed, len(values)).tolist() == values and len(packed) <= whole_numbers.most_bytes(
        len(values)
    )


@pytest.mark.parametrize("share", [0, 0.01, 0.7, 1])
def test_long_and_sparse_sums_travel_exactly(share):
    random = np.random.default_rng(0)
    values = random.integers(-(2**40), 2**40, 200_001) >> np.arange(200_001) // 6000
    values *= random.random(len(values)) < share
    packed = whole_numbers.pack(values)
    assert np.array_equal(whole_numbers.unpack(packed, len(values)), values)
    assert len(packed) < 6 * np.count_nonzero(values) + len(values) / 8


@given(damaged(whole_numbers.pack(np.arange(50) ** 5 * (np.arange(50) % 2))))
def test_damaged_sums_are_refused_or_have_the_right_size(data):
    try:
        assert whole_numbers.unpack(data, 50).shape == (50,)
    except FedgeError as error:
        assert str(error) == "its sums cannot be read"
