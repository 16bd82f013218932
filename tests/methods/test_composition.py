"""Methods joined with a plus, against their formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedge.errors import BadInput
from support.driver import job_with
from support.in_process import Line, Run
from support.regression import FULL_BATCH, descend, make_sites, mean, w_of

SITES = make_sites()


def proximal_ends(w):
    return {agent: descend(site, w, lambda local: 2 * (local - w)) for agent, site in SITES.items()}


def median(ends):
    return np.median(list(ends.values()), axis=0)


def test_fedprox_with_the_median(tmp_path):
    run, w = (
        Run(tmp_path, Line, SITES, train=FULL_BATCH, method={"name": "fedprox+median", "mu": 2}).play(),
        np.zeros(2),
    )
    for number in (1, 2, 3):
        w = median(proximal_ends(w))
        assert_allclose(w_of(run, number), w, rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "reduce"),
    [
        ("fedprox+fedadam", lambda ends: mean(SITES, ends)),
        (" FedAdam + FedProx", lambda ends: mean(SITES, ends)),
        (["fedadam", "median", "fedprox"], median),
    ],
)
def test_fedprox_with_fedadam(tmp_path, name, reduce):
    run = Run(tmp_path, Line, SITES, train=FULL_BATCH, method={"name": name, "mu": 2}).play(1).play()
    w, first, second = np.zeros(2), 0, 1e-6
    for number in (1, 2, 3):
        change = reduce(proximal_ends(w)) - w
        first, second = 0.9 * first + 0.1 * change, 0.99 * second + 0.01 * change**2
        w = w + 0.01 * first / (np.sqrt(second) + 1e-3)
        assert_allclose(w_of(run, number), w, rtol=1e-10)


def test_secure_scaffold_is_plain_scaffold_where_all_take_as_many_steps(tmp_path):
    plain, secure = (
        Run(tmp_path, Line, SITES, rounds=5, train=FULL_BATCH, method={"name": "scaffold"}, privacy=privacy).play()
        for privacy in ({}, {"secure_aggregation": True})
    )
    assert_allclose(w_of(secure), w_of(plain), rtol=1e-9)
    assert secure.records[-1]["metrics"].keys() == {"train_loss"}


def test_the_whole_is_as_demanding_as_each_of_its_parts():
    job = job_with(method={"name": "fedbn+multi_krum+fedyogi"})
    assert (job.quorum(), job.private, job.method.coarsest_step) == (5, ["type:*BatchNorm*"], 1 / 16)
    assert (job.method.inherited, job.method.models_written(5)) == (("first_moment", "second_moment"), 3)
    assert type(job).model_validate(job.model_dump(exclude_unset=True)) == job


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ({"name": "fedadam+fedyogi"}, "fedadam and fedyogi cannot be joined: both change the coordinator's step"),
        ({"name": "fedprox+scaffold"}, "both change the local step"),
        ({"name": "scaffold+median"}, "both change how updates combine"),
        ({"name": "fedbuff+fedadam"}, "both change the coordinator's step"),
        ({"name": "trees+fedprox"}, "only methods that average"),
        ({"name": "median+fedprox", "max_share": 0.5}, "counts all agents alike; remove .method. max_share"),
        ({"name": "fedprox+medain"}, "did you mean 'median'"),
        ({"name": "fedadam", "mu": 1}, r"it is fedprox's, so write name = 'fedadam\+fedprox'"),
    ],
)
def test_what_cannot_be_joined_is_refused(method, words):
    with pytest.raises(BadInput, match=words):
        job_with(method=method)
