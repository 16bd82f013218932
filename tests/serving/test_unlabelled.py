"""A table to predict from gives the inputs that the same rows gave in training."""

import duckdb
import numpy as np
import pytest

from fedge import facts
from fedge.data.tables.params import Params
from fedge.data.tables.reader import read_table
from fedge.data.tables.schema import Schema, describe
from fedge.data.tables.unlabelled import read_inputs
from fedge.errors import FedgeError

ROWS = "7,41.5,yes,north,1\n8,-999,no,south,2\n"
HEADER = "id,age,sick,site,ward\n"
SETTINGS = {"ignore": ["id"], "categorical": ["ward"], "missing": ["-999"]}
EXPECTED = [[41.5, 0, 0], [np.nan, 1, 1]]


def metadata_of(folder, text, **settings):
    (file := folder / "train.csv").write_text(text)
    params = Params(min_category_rows=1, **settings)
    pooled = facts.pool({"a": facts.encode(describe(read_table(file, params), params))})
    return Schema(facts.decode(pooled), params).metadata()


def read(folder, text, metadata):
    (file := folder / "new.csv").write_bytes(text.encode())
    return read_inputs(file, metadata)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (HEADER + ROWS, [2, 3]),
        ("age,site,ward\n41.5,north,1\n,south,2\n", [2, 3]),
        ("\ufeffNew patients\r\n\r\nWard;Note;Site;AGE;sick\r\n1,0;x;North ;41,5;\r\n\r\n2;y;SOUTH;NA;?\r\n", [4, 6]),
    ],
)
def test_columns_are_found_by_name_with_or_without_the_label(tmp_path, text, lines):
    inputs, *where = read(tmp_path, text, metadata_of(tmp_path, HEADER + ROWS, label="sick", **SETTINGS))
    np.testing.assert_array_equal(inputs, EXPECTED)
    assert where == ["line", lines]


@pytest.mark.parametrize(
    "settings",
    [
        {"label": "sick", "columns": HEADER.strip().split(","), **SETTINGS},
        {"label": 3, "ignore": ["1"], "categorical": ["5"], "missing": ["-999"]},
    ],
)
@pytest.mark.parametrize("text", [ROWS, ROWS.replace("yes", "").replace("no,", ","), "7,41.5,north,1\n8,?,south,2\n"])
def test_a_file_with_no_header_may_lack_the_label(tmp_path, settings, text):
    np.testing.assert_array_equal(read(tmp_path, text, metadata_of(tmp_path, ROWS, **settings))[0], EXPECTED)


def test_parquet_one_column_and_an_unknown_category(tmp_path, caplog):
    metadata = metadata_of(tmp_path, HEADER + ROWS, label="sick", **SETTINGS)
    duckdb.sql("select 2 as ward, 'east' as site, 30 as age").write_parquet(str(tmp_path / "new.parquet"))
    inputs, *where = read_inputs(tmp_path / "new.parquet", metadata)
    np.testing.assert_array_equal(inputs, [[30, np.nan, 1]])
    assert where == ["row", [1]] and "row 1: the model does not know this category of 'site'" in caplog.text
    assert (
        read(tmp_path, "age,site,ward\n-,?,n/a\n3,north,1\n", metadata)[2] == [3] and "line 2: left out" in caplog.text
    )
    metadata = metadata_of(tmp_path, HEADER + ROWS, label="sick", features=["age"])
    assert read(tmp_path, "age\n3\n4\n", metadata)[0].tolist() == [[3], [4]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("age,site\n1,north\n", "no column 'ward'"),
        ("41.5,north,1\n", "no header row names the model's columns: age, site, ward"),
        ("age,site,ward\nold,north,1\n", "'age' is text, and the model takes numbers"),
        ("age,site,ward\n", "no rows"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, text, words):
    with pytest.raises(FedgeError, match=words):
        read(tmp_path, text, metadata_of(tmp_path, HEADER + ROWS, label="sick", **SETTINGS))
