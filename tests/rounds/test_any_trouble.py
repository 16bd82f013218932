"""Any method, compression, privacy, grace and deadline, with devices that are lost, late, flapping or failing.

The driver fails a test whose round takes an unbounded number of exchanges.
"""

import math
import random
import re
from collections import Counter

import numpy as np
import pytest

from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.exchange.work import MASKING
from fedge.worker_messages import Fault, WorkFailed
from fedge_admin.simulation.exchange import Stuck
from support import trees
from support.bowls import bowl_run, make_bowls
from support.driver import job_with

METHODS = ["fedavg", "fedprox", "scaffold", "fedadam", "fedprox+median", "multi_krum", "fedbuff", "gossip", "trees"]
TROUBLES = ["lost", "late", "slow link", "flapping", "raising", "no data", "now and then", "not finite"]
NAMES = [f"s{number}" for number in range(7)]
ROUNDS = 4


class Troubles:
    """A lost device leaves for good at some invitation, and a flapping one for a while at any."""

    def __init__(self, chance, by_agent):
        self.by_agent, self._chance, self._invitations = by_agent, chance, Counter()
        self._lost_at = {agent: chance.randrange(1, 25) for agent in by_agent}

    def outage(self, agent, work):
        self._invitations[agent] += 1
        match self.by_agent.get(agent):
            case "lost" if self._invitations[agent] >= self._lost_at[agent]:
                return math.inf
            case "flapping" if self._chance.random() < 0.3:
                return self._chance.choice([1, 9, 11, 100])
        return 0

    def seconds(self, agent, work):
        return 500 if self.by_agent.get(agent) == "late" else 1

    def upload(self, agent, size):
        return size / 10 if self.by_agent.get(agent) == "slow link" else 0

    def fault(self, agent, request):
        trouble = self.by_agent.get(agent)
        if trouble == "no data" or (trouble == "now and then" and self._chance.random() < 0.3):
            raise WorkFailed(Fault.DATA, "its data is away")
        if trouble == "raising" and request.kind == "train":
            raise WorkFailed(Fault.JOB, "job fault: ValueError")

    def tamper(self, reply, start):
        is_spoilt = self.by_agent.get(reply.agent) == "not finite"
        return Blob.of(reply.payload.read()[:-8] + b"\xff" * 9) if is_spoilt else reply.payload


def draw_settings(chance):
    """Those that submit accepts."""
    while True:
        agents = {"min": chance.randint(1, 4), "per_round": chance.choice([None, None, 5])}
        agents |= {"grace": chance.choice([None, None, 0, 5]), "deadline": chance.choice([None, None, 5, 60])}
        tables = {
            "method": {"name": chance.choice(METHODS)},
            "agents": {key: value for key, value in agents.items() if value is not None},
            "transfer": {"compression": chance.choice(["none", "auto", "float16", "fedpaq"])},
            "privacy": chance.choice(
                [{}, {"secure_aggregation": True}, {"secure_aggregation": True, "noise": 0.01}, {"noise": 0.01}]
            ),
        }
        task = {"task": "table", "params": {"label": "y"}} if tables["method"]["name"] == "trees" else {}
        try:
            return tables, job_with(**tables, **task)
        except BadInput:
            continue


def play(folder, tables, names, troubles):
    driving = {name: getattr(troubles, name) for name in ("outage", "seconds", "upload", "fault")}
    if tables["method"]["name"] != "trees":
        evaluate = {"every": 1}
        return bowl_run(
            folder,
            make_bowls(names),
            rounds=ROUNDS,
            tamper=troubles.tamper,
            driving=driving,
            evaluate=evaluate,
            **tables,
        ).play()
    tables = tables | {"method": {"name": "trees", "max_depth": 2, "max_bin": 4}}
    inputs, labels = trees.make_rows("reg:squarederror", 30 * len(names))
    cuts, driving = range(30, len(labels), 30), driving | {"tamper": troubles.tamper}
    return trees.Run(folder, np.rint(inputs), labels, cuts, driving=driving, rounds=2, **tables)


@pytest.mark.parametrize("seed", [*range(60), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(60, 300))])
def test_a_job_commits_if_it_can_and_else_says_truly_why_not(tmp_path, seed):
    chance = random.Random(seed)
    tables, job = draw_settings(chance)
    names = NAMES[: chance.randint(max(3, job.quorum()), len(NAMES))]
    troubled = {agent: chance.choice(TROUBLES) for agent in chance.sample(names, chance.randint(1, 3))}
    sound = set(names) - troubled.keys()
    try:
        run = play(tmp_path, tables, names, Troubles(chance, troubled))
    except FedgeError as error:
        assert len(sound) < job.quorum(), f"{tables}, {troubled}: {error}"
        named = set(re.findall(r"\bs\d\b", str(error)))
        if waiting := re.search(r"waiting for (\d+) more agents? \((\d+) needed, (\d+) ready\)", str(error)):
            missing, needed, ready = map(int, waiting.groups())
            assert isinstance(error.__context__, Stuck) and "lost" in troubled.values()
            assert 0 < missing == needed - ready and needed == job.quorum()
        else:
            assert named & troubled.keys(), f"{tables}, {troubled}: {error}"
        return
    assert len(run.records) == run.job.rounds
    for commit in run.commits[1:]:
        counted = {agent for update in commit.updates for agent in update.agents}
        assert job.samples_in_secret or job.quorum() <= len(counted) <= (job.agents.per_round or len(names))
        assert not {troubled.get(agent) for agent in counted} & {"raising", "no data", "not finite"}
    assert not any(record.get("lost_state") for record in run.records)
    # Under differential privacy a round takes no more agents than round 0 had, and so may be a sample.
    if not (job.privacy.is_differential or job.agents.per_round):
        counted = {agent for record in run.records for agent in record["agents"]}
        assert set(names) - counted <= set(re.findall(r"\bs\d\b", run.reason)), run.reason


def test_secure_trees_wait_for_a_site_that_left_in_mid_tree_and_then_go_on(tmp_path):
    def outage(agent, work):
        is_mid_tree = work.round == 2 and work.kind == MASKING and not left
        left.extend([work] if is_mid_tree and agent == "s2" else [])
        return 1000 if is_mid_tree and agent == "s2" else 0

    rows, left = trees.make_rows("reg:squarederror"), []
    job = {"cuts": (300, 600), "rounds": 2, "method": {"max_depth": 2}, "privacy": {"secure_aggregation": True}}
    run = trees.Run(tmp_path, *rows, driving={"outage": outage}, **job)
    assert run.fleet.now > 1000 and run.model.read() == trees.Run(tmp_path, *rows, **job).model.read()


@pytest.mark.parametrize(("upload", "completes"), [(12, True), (100, False)])
def test_a_secure_sum_with_a_deadline_shorter_than_an_upload_completes_or_says_so(tmp_path, upload, completes):
    driving = {
        "upload": lambda agent, size: (
            upload * (size > 4096 and run.asks[-1].work.options.get("step") == "shares") if run.asks else 0
        )
    }
    run = bowl_run(
        tmp_path, make_bowls("abc"), agents={"deadline": 5}, privacy={"secure_aggregation": True}, driving=driving
    )
    if completes:
        assert len(run.play().records) == 3
    else:
        with pytest.raises(FedgeError, match="a, b, c: missed the deadline of 5 s"):
            run.play()


def test_fedbuff_goes_on_when_its_quickest_device_leaves_before_it_can_evaluate(tmp_path):
    driving = {
        "seconds": lambda agent, work: {"a": 0.1, "b": 8, "c": 11}[agent],
        "outage": lambda agent, work: math.inf if (agent, work.kind, work.round) == ("a", "evaluate", 2) else 0,
    }
    run = bowl_run(
        tmp_path,
        make_bowls("abc"),
        rounds=6,
        method={"name": "fedbuff", "buffer": 2},
        evaluate={"every": 1},
        driving=driving,
    ).play()
    assert [record["agents"] for record in run.records[3:]] == [["b", "c"]] * 3


def test_a_fault_in_evaluate_fails_an_asynchronous_job_in_its_first_round(tmp_path):
    def fault(agent, request):
        if request.kind == "evaluate":
            raise WorkFailed(Fault.JOB, "job fault: KeyError")

    run = bowl_run(
        tmp_path,
        make_bowls("ab"),
        rounds=50,
        method={"name": "fedbuff"},
        evaluate={"every": 1},
        driving={"fault": fault},
    )
    with pytest.raises(FedgeError, match=r"round 1: .*KeyError"):
        run.play()


def test_the_closing_reason_outlives_a_restart(tmp_path):
    def fault(agent, request):
        if agent == "c" or (agent == "d" and request.round > 2):
            raise WorkFailed(Fault.DATA, f"{agent} has no data")

    def online(number):
        return "abcd" if number < 5 else "ab"

    run = bowl_run(tmp_path, make_bowls("abcd"), rounds=6, present=online, driving={"fault": fault}).play(4).play()
    assert re.fullmatch(
        "all 6 rounds done; it went without c: c has no data; d after round 2: d has no data", run.reason
    )


@pytest.mark.parametrize("broken", ["all, for a while", "one, for good"])
def test_a_secret_sample_outlasts_data_that_is_away(tmp_path, broken):
    def fault(agent, request):
        if request.round >= 20 and not outage:
            outage.append(run.fleet.now + 20)
        is_away = bool(outage) and run.fleet.now < outage[0]
        if outage and (agent == "c" if broken == "one, for good" else is_away):
            raise WorkFailed(Fault.DATA, "its data is away")

    outage, tables = [], {"privacy": {"noise": 0.01}, "agents": {"per_round": 2}}
    run = bowl_run(tmp_path, make_bowls("abcd"), rounds=100, driving={"fault": fault}, **tables)
    assert run.play().reason == "all 100 rounds done"
