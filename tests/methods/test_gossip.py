"""Gossip: its steps, its groups and its topology files."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedge.errors import BadInput, FedgeError
from fedge.methods import topology
from support.in_process import Line, Run
from support.regression import FULL_BATCH, descend, make_sites, mean, w_of

SITES = make_sites((4, 6, 10, 5, 8))


def test_damped_momentum_and_the_mean_match_distfedpaq(tmp_path):
    case = json.loads(Path(__file__).with_name("damped_sgd.json").read_text())
    nodes, seen = dict(zip("abc", case["nodes"], strict=True)), {agent: [] for agent in "abc"}

    class Replay(Line):
        def train(self, model, data):
            node, optimizer = nodes[self.agent], self.optimizer(model)
            x, y, w0 = (torch.tensor(node[key], dtype=torch.float64) for key in ("x", "y", "w0"))
            if self.round == 1:
                model.weight.data[0] = w0
            for batch in node["batches" if self.round == 1 else "batches_after_average"]:
                optimizer.zero_grad()
                self.loss(model(x[batch]), y[batch]).backward()
                optimizer.step()
                seen[self.agent].append(model.weight[0].tolist())

    sizes = dict(zip("abc", map(int, case["average_weights"]), strict=True))
    sites = {agent: (np.zeros((size, 4)), np.zeros(size)) for agent, size in sizes.items()}
    train = {"optimizer": "damped_sgd", "lr": case["lr"], "momentum": case["momentum"], "keep_optimizer": True}
    run = Run(tmp_path, Replay, sites, rounds=2, train=train, method={"name": "gossip", "k": 3}).play()
    assert_allclose(w_of(run, 1), case["average"], rtol=0, atol=1e-9)
    for agent, node in nodes.items():
        assert_allclose(seen[agent], node["w_after_each_step"] + node["w_after_each_later_step"], rtol=0, atol=1e-9)


def test_each_node_keeps_its_own_model_through_absence(tmp_path):
    cohorts = {1: "abcd", 2: "abcde", 3: "abde", 4: "abcde", 5: "abcde"}
    method = {"name": "gossip", "groups": 2}
    run = Run(tmp_path, Line, SITES, cohorts.get, rounds=5, train=FULL_BATCH, method=method).play()
    own, centre, contacts = {}, np.zeros(2), Counter()
    for number, record in enumerate(run.records, start=1):
        present = {agent: descend(SITES[agent], own.get(agent, centre)) for agent in cohorts[number]}
        assert len(record["method"]["groups"]) == 2
        for group in record["method"]["groups"]:
            present |= dict.fromkeys(group, mean(SITES, {agent: present[agent] for agent in group}))
            contacts.update(group)
        own, centre = own | present, mean(SITES, present)
        for agent, w in own.items():
            assert_allclose(w_of(run, number, f"state.node.{agent}"), w)
        assert_allclose(w_of(run, number), centre)
        spread = mean(SITES, {agent: ((w - centre) ** 2).sum() for agent, w in present.items()})
        assert record["metrics"]["distance"] == pytest.approx(spread**0.5, rel=1e-5)
    assert run.records[-1]["method"]["contacts"] == contacts


@given(st.integers(1, 12), st.integers(2, 3), st.integers(1, 6), st.integers(0, 999))
def test_groups_are_disjoint_and_follow_the_ring(nodes, k, most, seed):
    names = topology.in_order(f"pi-{number}" for number in reversed(range(nodes)))
    groups = topology.draw(topology.ring(names), names, k, most, random.Random(seed))
    members = [agent for group in groups for agent in group]
    assert len(members) == len(set(members)) == k * len(groups) and (nodes >= k) <= len(groups) <= most
    for node, *peers in groups:
        assert all((int(peer[3:]) - int(node[3:])) % nodes in (1, nodes - 1) for peer in peers)


def test_peers_are_drawn_by_their_row():
    row, chance = topology.from_matrix([[5, 1, 3], [1, 0, 0], [0, 1, 0]], "abc"), random.Random(0)
    drawn = Counter("".join(topology.draw(row, "abc", 2, 1, chance)[0]) for _ in range(6000))
    assert {pair: n / 2000 for pair, n in drawn.items()} == pytest.approx(
        {"ab": 0.25, "ac": 0.75, "ba": 1, "cb": 1}, abs=0.06
    )


@pytest.mark.parametrize("text", ["0,1,0\n1,0,0\n1,0,0", "a,b,c\n0,1,0\n1,0,0\n1,0,0"])
def test_a_csv_steers_the_groups(tmp_path, text):
    (tmp_path / "p.csv").write_text(text)
    method, present = {"name": "gossip", "topology": "p.csv"}, lambda number: "abc" if number == 1 else "abcd"
    run = Run(tmp_path, Line, SITES, present, rounds=15, method=method).play()
    assert {"".join(record["method"]["groups"][0]) for record in run.records} == {"ab", "ba", "ca"}
    assert all(record["agents"] == ["a", "b", "c"] for record in run.records)


def test_a_csv_with_no_names_needs_as_many_agents_as_rows(tmp_path):
    (tmp_path / "p.csv").write_text("0,1,1\n1,0,1\n1,1,0")
    run = Run(tmp_path, Line, SITES, method={"name": "gossip", "topology": "p.csv"})
    with pytest.raises(FedgeError, match="3 rows for 5 agents"):
        run.play()
    assert run.asks[-1].who.quorum == 3


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n0,.5\n2,0\n",
        ",a,b,\na,0,.5,\nb,2,0,\n",
        "\ufeff,a,b\r\nb,2,0\r\n\r\na,0,0.5\r\n",
        "from;a;b\na;0;0,5\nb;2;0\n;;\n",
        '"a", "b"\n0 , 5e-1\n2,0',
    ],
)
def test_forms_of_csv(text):
    assert topology.read_csv(text.encode(), "p.csv", 1) == (["a", "b"], [[0, 0.5], [2, 0]])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "a row for each agent"),
        (b"\xff\xfe", "not UTF-8"),
        (b"0,1\n1", "row 2"),
        (b"0,-1\n1,0", "none negative"),
        (b"0,1\nnan,0", "row 2"),
        (b"0,1\n0,1", "fewer than k - 1"),
        (b"a,a\n0,1\n1,0", "each agent once"),
        (b",a,b\na,0,1\nc,1,0", "one row"),
    ],
)
def test_a_bad_csv_is_refused(data, words):
    with pytest.raises(BadInput, match=words):
        topology.read_csv(data, "p.csv", 1)
