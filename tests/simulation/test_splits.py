"""Dealing out items, and splitting tables by a column."""

import duckdb
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedge.errors import BadInput, FedgeError
from fedge_admin.simulation.columns import split_by_column
from fedge_admin.simulation.options import Options
from fedge_admin.simulation.population import populate
from fedge_admin.virtual.splits import Deal, Split

LABELS = {"train": np.arange(20_000) % 10, "test": np.arange(5_000) % 10}


def counts(split, part="train", seed=0):
    """Items by agent and label."""
    rows = Deal(split, seed, LABELS.get).rows(part, len(LABELS[part]))
    return np.array([np.bincount(LABELS[part][own], minlength=10) for own in rows])


@given(st.lists(st.integers(-3, 5), min_size=1, max_size=200), st.sampled_from([None, 1e-3, 0.5, 100]), st.data())
def test_every_item_has_one_owner_and_every_agent_has_some(labels, concentration, data):
    agents = data.draw(st.integers(1, len(labels)))
    split = Split("dirichlet", agents, concentration) if concentration else Split("iid", agents)
    rows = Deal(split, data.draw(st.integers()), lambda part: np.array(labels)).rows("train", len(labels))
    assert sorted(np.concatenate(rows)) == list(range(len(labels)))
    assert len(rows) == agents and min(map(len, rows)) >= min(2, len(labels) // agents)


@pytest.mark.parametrize("concentration", [0.1, 0.5, 10])
def test_shares_vary_as_a_dirichlet_distribution_does(concentration):
    shares = np.array([counts(Split("dirichlet", 10, concentration), seed=seed) for seed in range(30)]) / 2000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * concentration + 1), rel=0.1)


def test_an_agent_is_tested_on_its_own_mix_of_labels():
    split = Split("dirichlet", 10, 0.5)
    assert np.abs(counts(split) / 4 - counts(split, "test")).max() <= 1.25


@pytest.mark.parametrize(("agents", "each"), [(10, 1), (10, 2), (4, 3), (100, 3), (1, 10)])
def test_each_agent_has_k_labels_and_their_holders_have_equal_parts(agents, each):
    held = counts(Split("labels", agents, each))
    assert set((held > 0).sum(1)) == {each} and set(held.sum(0)) == {2000}
    assert all(np.ptp(column[column > 0]) <= 1 for column in held.T)
    assert np.array_equal(counts(Split("labels", agents, each), "test") > 0, held > 0)


@pytest.mark.parametrize(
    ("split", "words"),
    [
        (Split("labels", 3, 2), "takes 4 to 10"),
        (Split("labels", 3, 11), "takes 4 to 10"),
        (Split("iid", 30_000), "too few"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(split, words):
    with pytest.raises(FedgeError, match=words):
        counts(split)


@pytest.mark.parametrize(
    "split", ["", "random", "iid:3", "dirichlet", "dirichlet:0", "dirichlet:nan", "labels:1.5", "column:"]
)
def test_a_misspelt_split_is_refused(tmp_path, split):
    with pytest.raises(BadInput, match="--split takes iid"):
        populate(tmp_path, Options(split=split), tmp_path)


def test_folders_are_agents_unless_hidden(tmp_path):
    for name in ("south", "north", ".git", "__MACOSX"):
        (tmp_path / name).mkdir()
    (tmp_path / "README").touch()
    assert populate(tmp_path, Options(split="folders"), tmp_path).agents == ["north", "south"]
    with pytest.raises(BadInput, match="sub-folders for 2 agents"):
        populate(tmp_path, Options(split="folders", agents=3), tmp_path)


def test_rows_keep_their_bytes_under_the_same_head(tmp_path):
    head, rows = (
        b"\xef\xbb\xbfExport of sites\r\nnote; Site ;x\r\n",
        [b'"a;\r\nb";../up;1,5\r\n', b"caf\xe9;;2\r\n", b"c; ../UP;3"],
    )
    (tmp_path / "train.csv").write_bytes(head + rows[0] + b"\r\n" + rows[1] + rows[2])
    (tmp_path / "test.CSV").write_bytes(head + rows[1])
    split_by_column(tmp_path, "site", tmp_path / "out")
    written = {str(path.relative_to(tmp_path / "out")): path.read_bytes() for path in tmp_path.glob("out/*/*")}
    assert written == {
        "-up/train.csv": head + rows[0] + rows[2],
        "-up/test.CSV": head,
        "blank/train.csv": head + rows[1],
        "blank/test.CSV": head + rows[1],
    }
    with pytest.raises(BadInput, match="no column 'sites'; did you mean 'Site'"):
        split_by_column(tmp_path, "sites", tmp_path / "out")


def test_parquet_keeps_its_types(tmp_path):
    duckdb.sql("select range % 2 as site, range / 2 as x from range(5)").write_parquet(str(tmp_path / "all.parquet"))
    population = populate(tmp_path / "all.parquet", Options(split="column:site"), tmp_path / "out")
    assert population.agents == ["0", "1"] and population.split.file == "all.parquet"
    assert duckdb.read_parquet(str(tmp_path / "out/1/all.parquet")).fetchall() == [(1, 0.5), (1, 1.5)]
