"""reid_scores.json holds what the evaluators of EasyFL (8a9554e) and torchreid (f8cd150) gave on synthetic inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity

import fedge
from fedge.errors import BadInput

CASES = json.loads(Path(__file__).with_name("reid_scores.json").read_text())


@pytest.mark.parametrize("convention", ["torchreid", "easyfl"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_scores_match_both_evaluators(case, convention, monkeypatch):
    monkeypatch.setattr(fedge.reid, "_BLOCK_VALUES", 100)
    columns = [case[side][key] for side in ("query", "gallery") for key in ("features", "ids", "cameras")]
    assert fedge.reid.scores(*columns, convention=convention) == pytest.approx(case[convention], abs=1e-5)


@given(st.integers(0, 10**6), st.integers(1, 40))
def test_average_precision_matches_scikit_learn(seed, size):
    random = np.random.default_rng(seed)
    query, gallery = random.normal(size=(1, 8)), random.normal(size=(size, 8)) * random.uniform(0.1, 9, (size, 1))
    ids, cameras = random.integers(-1, 3, size), random.integers(0, 3, size)
    ids[0], cameras[0] = 1, 2
    counted = (ids != -1) & ~((ids == 1) & (cameras == 0))
    expected = average_precision_score(ids[counted] == 1, cosine_similarity(query, gallery)[0, counted])
    assert fedge.reid.scores(query, [1], [0], gallery, ids, cameras)["mAP"] == pytest.approx(expected)


def test_a_gallery_of_three():
    found = fedge.reid.scores([[1, 0]], [7], [1], [[1, 0.1], [1, 0.5], [0, 1]], [8, 7, 9], [2, 2, 2])
    assert found == {"rank1": 0, "rank5": 1, "rank10": 1, "mAP": 0.5}


def test_a_collapsed_model_gains_nothing_from_the_gallery_s_order():
    found = fedge.reid.scores(np.zeros((1, 4)), [1], [1], np.zeros((20, 4)), range(1, 21), [2] * 20)
    assert found == {"rank1": 0, "rank5": 0, "rank10": 0, "mAP": 1 / 20}


@pytest.mark.parametrize(
    ("position", "value", "words"),
    [
        (0, [[np.nan, 0]], "NaN"),
        (0, [[1, 0, 0]], "3 wide"),
        (3, [], "one row for each image"),
        (4, [1, 2], "gallery ids must be 1 numbers"),
        (5, [1], "no query has a match"),
        (6, "torchried", "did you mean 'torchreid'"),
    ],
)
def test_bad_input_is_named(position, value, words):
    arguments = [[[1, 0]], [1], [1], [[1, 0]], [1], [2], "torchreid"]
    arguments[position] = value
    with pytest.raises(BadInput, match=words):
        fedge.reid.scores(*arguments)
