"""The table reader and the pooled schema, without torch."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedge import facts
from fedge.data.tables.params import Params
from fedge.data.tables.reader import read_split, read_table
from fedge.data.tables.schema import Schema, describe
from fedge.errors import FedgeError

PLAIN = "age,pay,home town,y\n63,1250.5,Bern,1\n41,,Lyon,0\n57,-0.25,,1\n"
CELLS = {"age": [63, 41, 57], "pay": [1250.5, None, -0.25], "home_town": ["bern", "lyon", None], "y": [1, 0, 1]}
NAMES = ["age", "pay", "home town", "y"]


def read(folder, text, **params):
    (folder / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(folder / "t.csv", Params(**{"label": "y"} | params))


def cells_of(table):
    return {
        key: [None if v != v else v if c.words is None else c.words[int(v)].lower() for v in c.values.tolist()]
        for key, c in table.columns.items()
    }


def pooled(folder, sites, **params):
    """The schema, and what each site sent."""
    chosen = Params(**{"label": "y"} | params)
    sent = {name: json.dumps(facts.encode(describe(read(folder, t, **params), chosen))) for name, t in sites.items()}
    return Schema(facts.decode(facts.pool({name: json.loads(s) for name, s in sent.items()})), chosen), sent


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace("1\n", "1.\n").replace("41,", "41\0,"),
        PLAIN.replace(",", ";").replace(".", ","),
        "sep=,\nThe outcome,y,,\n\n" + PLAIN + ",,,\nSource: us,,,\n",
        PLAIN.replace(",", "  ,  ").upper(),
        PLAIN.replace("41", PLAIN.splitlines()[0] + "\n41"),
        'Y,Home_Town,,Pay,Age,\n1,Bern,0,"$1,250.50",63.0,\n0,Lyon,1,NA,41,\n1,?,2,(0.25),5.7e1,\n',
        "age;pay;home town;y\n63;1.250,5;Bern;1\n41;None;Lyon;0\n57;\u221225%;n/a;1",
        PLAIN.partition("\n")[2],
        "Our patients\n" + PLAIN.partition("\n")[2].replace(",", ";").replace(".", ","),
        "63  1250.5 Bern 1\n41 ? Lyon 0\n 57 -.25 ? 1\n",
    ],
)
def test_one_table_written_in_many_ways(tmp_path, text):
    has_header = "age" in text.lower()
    assert cells_of(read(tmp_path, text, columns=NAMES)) == CELLS
    assert not has_header or cells_of(read(tmp_path, text)) == CELLS


def test_parquet_reads_as_its_csv_does(tmp_path):
    read(tmp_path, PLAIN)
    duckdb.read_csv(str(tmp_path / "t.csv")).write_parquet(str(tmp_path / "t[1].parquet"))
    assert cells_of(read_table(tmp_path / "t[1].parquet", Params(label="y"))) == CELLS
    with pytest.raises(FedgeError, match="not a whole Parquet file"):
        read(tmp_path, (tmp_path / "t[1].parquet").read_bytes()[:-9])


def test_a_label_by_position_and_missing_values_by_column(tmp_path):
    table = read(tmp_path, "0,0,1\n2,3,0\n", label=3, missing={"2": [0]})
    assert cells_of(table) == {"1": [0, 2], "2": [None, 3], "3": [1, 0]}


@pytest.mark.parametrize(
    ("text", "params", "value"),
    [
        ("x;z;y\n1,234;0,5;1\n", {}, 1.234),
        ("x;z;y\n1,234;0.5;1\n", {}, 1234),
        ("x;z;y\n1.234;0,5;1\n", {}, 1234),
        ("x;z;y\n1.234;5;1\n", {}, 1.234),
        ("x;z;y\n1,234;5;1\n", {"decimal": ","}, 1.234),
    ],
)
def test_the_rest_of_the_file_settles_a_doubtful_number(tmp_path, text, params, value):
    assert cells_of(read(tmp_path, text, **params))["x"] == [value]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x,y\n1,1\n\n2,1\nSECRET,0\n", "line 5: the column 'x' has text among its numbers"),
        ("x,y\n1,1\n2,1\n3_4,0\n", "line 4: the column 'x' has text"),
        ("x;y\n1,234;1\n", "line 2: a comma in the column 'x' could mark decimals or thousands"),
        ("x,y\n1,1\n-inf,0\n", "line 3: the column 'x' has an infinite value"),
        ("x,z,y\n1,1,1\n2,SECRET\n", "line 3 has 2 cells"),
        ("x,z,y\n1,1,1\n2,1,5,SECRET\n", "line 3 has 4 cells"),
        ('x,z,y\n1,1,1\n2,"SECRET,1\n3,a,1\n4,b",0\n', "line 3 opens a quote"),
        ("SECRET,1\nSECRET,0\n", "no header row names the column 'y'"),
        ("SECRET,3,y\nb,4,n\nc,5,y\n", "no header row names the column 'y'"),
        ("x,X,y\n1,2,3\n", "two columns are named 'x'"),
        ("x,y\né,1\n".encode("latin-1"), "not UTF-8"),
        (b"PK\x03\x04", "workbook"),
        ("\n", "empty"),
    ],
)
def test_an_error_gives_the_place_and_quotes_no_cell(tmp_path, text, words):
    with pytest.raises(FedgeError, match=words) as raised:
        read(tmp_path, text)
    assert "t.csv" in str(raised.value) and "secret" not in str(raised.value).lower()


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.none() | st.floats(-1e30, 1e30), st.sampled_from(["a,b", 'c"d', "e;f"])), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
)
def test_what_the_csv_module_writes_comes_back_exactly(rows, delimiter, mark):
    with tempfile.NamedTemporaryFile("w", newline="") as file:
        written = [("" if x is None else repr(x).replace(".", mark), y) for x, y in rows]
        csv.writer(file, delimiter=delimiter).writerows([("x", "y"), *written])
        file.flush()
        found = cells_of(read_table(Path(file.name), Params(label="y", decimal=mark)))
    assert list(zip(found["x"], found["y"], strict=True)) == rows


def test_a_column_may_turn_out_to_be_text_far_down(tmp_path):
    table = read(tmp_path, "x,y\n" + "1.0,0\n" * 20_000 + "A,1\n" * 15_000 + "a ,1\n" * 15_000)
    assert table.columns["x"].counts() == {"1": 20_000, "A": 30_000}


def test_held_out_rows_stay_put_as_the_file_grows_and_a_test_file_wins(tmp_path):
    def split(name):
        return set(read_split(tmp_path, name, Params(label="y", holdout=0.2)).columns["x"].values)

    read(tmp_path, "x,y\n" + "".join(f"{row},0\n" for row in range(100)))
    before = split("test")
    assert len(before) == 20 and split("train") == set(range(100)) - before
    assert read_split(tmp_path, "test", Params(label="y")) is None
    read(tmp_path, "x,y\n" + "".join(f"{row},0\n" for row in range(150)))
    assert split("test") & set(range(100)) == before
    (tmp_path / "TEST.CSV").write_text("y,x\n1,-1\n")
    assert split("test") == {-1} and len(split("train")) == 150


def test_the_schema_is_that_of_the_rows_pooled_and_rare_words_stay_home(tmp_path):
    north, south = np.arange(12.0), np.arange(6.0) * 100
    a = "x,town,y\n" + "".join(f"{x},{'$add' if x < 5 else 'Bern' if x < 11 else 'SECRET'},no\n" for x in north)
    b = "Y;TOWN;X\n" + "".join(f"yes;BERN;{x}\n" for x in south) + "SECRET;Bern;\n;Bern;9\n"
    schema, sent = pooled(tmp_path, {"a": a, "b": b})
    assert "SECRET" not in str(sent)
    x, town = schema.features
    assert (x.mean, x.scale) == pytest.approx((np.r_[north, south].mean(), np.r_[north, south].std()))
    assert town.categories == ["$add", "BERN"] and schema.label.categories == ["no", "yes"]
    rows = schema.encode(read(tmp_path, b), "train")
    assert rows.inputs.tolist() == [[x, 1] for x in south] and set(rows.targets) == {1} and rows.skipped == 2
    assert np.isnan(schema.encode(read(tmp_path, a), "train").inputs[-1, 1])


@pytest.mark.parametrize(
    ("labels", "params", "classes"),
    [
        ([10, 2] * 5, {}, ["2", "10"]),
        ([10, 2] * 5, {"kind": "regression"}, None),
        ([0.5, 2] * 5, {}, None),
        (range(10), {}, None),
        (range(10), {"positive": [8, 9.0]}, ["negative", "positive"]),
        (["b", "a"], {"classes": ["B", "A"]}, ["B", "A"]),
    ],
)
def test_the_label_decides_between_classes_and_a_quantity(tmp_path, labels, params, classes):
    text = "x,y\n" + "".join(f"1,{label}\n" for label in labels)
    assert pooled(tmp_path, {"a": text}, **params)[0].label.categories == classes


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ("z,y\n1,0\n", "the column 'x' is numeric at a, c but missing at b"),
        ("x,z,y\nlow,1,0\n", "the column 'x' is numeric at a, c but text at b"),
    ],
)
def test_sites_that_differ_are_named_with_the_column(tmp_path, odd, words):
    usual = "x,z,y\n" + "1,1,0\n2,1,1\n" * 5
    with pytest.raises(FedgeError, match=words):
        pooled(tmp_path, {"a": usual, "b": odd, "c": usual})
    schema, _ = pooled(tmp_path, {"a": usual, "empty": "x,z,y\n?,1,0\n"})
    with pytest.raises(FedgeError, match="column 'x'"):
        schema.encode(read(tmp_path, odd), "train")


def test_an_ignored_column_is_not_sent_and_a_misspelt_one_is_refused(tmp_path):
    sites = {"a": "x,name,y\n" + "1,SECRET,0\n2,SECRET,1\n" * 5, "b": "x,y\n1,0\n"}
    schema, sent = pooled(tmp_path, sites, ignore=["Name"])
    assert [field.name for field in schema.features] == ["x"] and "SECRET" not in str(sent)
    with pytest.raises(FedgeError, match="no site has the column 'nmae'; did you mean 'name'"):
        pooled(tmp_path, {"a": sites["a"]}, ignore=["nmae"])


def test_it_needs_no_torch():
    code = "import sys, fedge.data.tables.schema; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
