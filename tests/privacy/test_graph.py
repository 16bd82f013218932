"""The degree and the threshold of a secure sum: against SciPy, and on the graph that is really drawn."""

import math
import random
import secrets

import numpy as np
import pytest
from scipy import sparse
from scipy.stats import binom, hypergeom

from fedge.blob import INLINE_BYTES
from fedge.privacy import masks, shamir
from fedge.privacy.party import Party
from fedge.privacy.secure_sum import draw_graph
from fedge.privacy.sparse import MAX_AGENTS
from fedge.v1.masking_pb2 import Keys, Neighbours

LARGE = [*range(34, 130), 200, 500, 1000, 4096, 10_000, MAX_AGENTS]
SIMULATED = [34, 40, 50, 64, 100, 1000, pytest.param(10_000, marks=pytest.mark.slow)]
SUMS = 2000


def released_graph(cohort):
    """The degree and the threshold in fedge 0.1.0."""
    degree = min(cohort - 1, 2 * math.ceil(3 * math.log2(cohort)))
    return degree, 2 * (degree + 1) // 3 + 1


def chance_of_capture(cohort, degree, threshold, colluders):
    return (cohort - colluders) * hypergeom.sf(threshold - 1, cohort - 1, colluders, degree)


def holders_in(cohort, monkeypatch):
    """A matrix with a row for each agent, and a 1 for each holder of its shares."""
    monkeypatch.setattr(secrets, "SystemRandom", lambda: random.Random(cohort))
    graph = draw_graph([str(number) for number in range(cohort)])
    pairs = [(int(agent), int(holder)) for agent, peers in graph.items() for holder in (agent, *peers)]
    return sparse.csr_array((np.ones(len(pairs), np.int16), np.transpose(pairs)))


def exactly(chosen, cohort, generator, times):
    """A column for each time, which is true for that many agents."""
    return generator.permuted(np.tile(np.arange(cohort) < chosen, (times, 1)), axis=1).T


def test_small_cohorts_keep_the_released_graph_which_is_complete_but_for_32():
    small = range(2, masks.LARGEST_SMALL_COHORT + 1)
    assert [(masks.degree(n), masks.threshold(n)) for n in small] == list(map(released_graph, small))
    assert [n for n in small if masks.degree(n) != n - 1] == [32]


def test_a_released_agent_refuses_a_large_cohort_since_it_counts_its_neighbours():
    assert [n for n in LARGE if masks.degree(n) == released_graph(n)[0]] == []


def test_the_numbers_are_part_of_the_protocol():
    pinned = {34: (33, 20), 64: (58, 34), 100: (60, 35), 1000: (142, 91), 10_000: (172, 110), MAX_AGENTS: (192, 122)}
    assert {n: (masks.degree(n), masks.threshold(n)) for n in pinned} == pinned


def test_the_threshold_is_the_highest_that_a_fifth_dropping_out_allows():
    for cohort in LARGE:
        holders, needed = masks.degree(cohort) + 1, masks.threshold(cohort)
        neighbourhoods = 1 if holders == cohort else cohort
        by_chance, with_one_more = neighbourhoods * binom.cdf([needed - 1, needed], holders, 0.8)
        assert by_chance <= 0.002 < with_one_more, cohort
        assert neighbourhoods * hypergeom.cdf(needed - 1, cohort, cohort - round(cohort / 5), holders) <= 0.002, cohort


def test_a_third_colluding_neither_hold_a_secret_nor_cut_the_ring():
    for cohort in LARGE:
        degree, needed = masks.degree(cohort), masks.threshold(cohort)
        gone = cohort // 3 + round(cohort / 5)
        cut = 0 if degree == cohort - 1 else math.comb(cohort, 2) * hypergeom.pmf(degree, cohort, gone, degree)
        assert cut + chance_of_capture(cohort, degree, needed, cohort // 3) <= 2**-40, cohort
        assert 2 * needed > degree + 1, cohort


@pytest.mark.parametrize("share", [0.1, 0.2, 1 / 3])
def test_colluders_have_no_better_chance_than_on_the_released_graph(share):
    for cohort in LARGE:
        colluders = int(share * cohort)
        now = chance_of_capture(cohort, masks.degree(cohort), masks.threshold(cohort), colluders)
        assert now <= chance_of_capture(cohort, *released_graph(cohort), colluders), cohort


@pytest.mark.parametrize("cohort", SIMULATED)
def test_well_under_one_sum_in_a_hundred_fails_when_a_fifth_drop_out(cohort, monkeypatch):
    holders, generator = holders_in(cohort, monkeypatch), np.random.default_rng(cohort)
    by_chance = generator.random((cohort, SUMS)) < 0.2
    for dropped in (by_chance, exactly(round(cohort / 5), cohort, generator, SUMS)):
        fewest_left = (holders @ ~dropped).min(axis=0)
        assert np.mean(fewest_left < masks.threshold(cohort)) < 0.005


@pytest.mark.parametrize("cohort", SIMULATED)
def test_honest_survivors_stay_connected_and_keep_their_secrets(cohort, monkeypatch):
    holders, generator = holders_in(cohort, monkeypatch), np.random.default_rng(cohort)
    for _ in range(20):
        colluders, dropouts, survivors = np.split(generator.permutation(cohort), [cohort // 3, cohort * 8 // 15])
        held_by_colluders = holders[:, colluders].sum(axis=1)
        assert held_by_colluders[[*dropouts, *survivors]].max() < masks.threshold(cohort)
        assert sparse.csgraph.connected_components(holders[survivors][:, survivors])[0] == 1


def test_the_largest_neighbourhoods_shares_ride_in_a_message():
    names = [f"{number:063}" for number in range(masks.degree(MAX_AGENTS) + 1)]
    first, *others = parties = [Party("sum", name, 3, None) for name in names]
    offers = {name: Keys.FromString(party.keys()) for name, party in zip(names[1:], others, strict=True)}
    shares = first.shares(Neighbours(cohort=MAX_AGENTS, keys=offers).SerializeToString())
    assert len(shares) <= min(INLINE_BYTES, 256 * len(parties))


@pytest.mark.parametrize("cohort", [3, 34, 1000, MAX_AGENTS])
def test_any_holders_that_reach_the_threshold_give_the_secret_back(cohort):
    secret, needed = shamir.new_secret(), masks.threshold(cohort)
    shares = list(enumerate(shamir.split(secret, masks.degree(cohort) + 1, needed), start=1))
    for chosen in (shares, shares[:needed], shares[-needed:], random.Random(cohort).sample(shares, needed)):
        assert shamir.combine(dict(chosen)) == secret
        assert shamir.combine(dict(chosen[: needed - 1])) != secret
