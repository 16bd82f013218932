"""Evaluation's timing, early stopping, and settings that are refused."""

import pytest

from fedge.errors import BadInput, FedgeError
from fedge.job import parse_job
from fedge.settings.job import Evaluate
from support.in_process import Line, Run
from support.regression import make_sites

SITES = {agent: site * 2 for agent, site in make_sites().items()}


class Scripted(Line):
    def train(self, model, data):
        return {"loss": [1, 0.5, 0.3, 0.29, 0.1, 0.1, 0.1, 0.1][self.round - 1]}

    def evaluate(self, model, data):
        return {"score": [0.5, 0.7, 0.6, 0.71, 0.65, 0.7, 0.9, 0.8][self.round - 1]}


@pytest.mark.parametrize(
    ("rules", "evaluated", "best", "words"),
    [
        ({"every": 3}, [3, 6, 8], None, "all 8 rounds done"),
        ({"every": 0, "loss_below": 0.4}, [3], None, "0.3, is below 0.4"),
        ({"every": 3, "loss_change_below": 0.02}, [3, 4], None, "changed by 0.01"),
        ({"metric": "score", "patience": 2}, [1, 2, 3, 4, 5, 6], 4, "did not improve in 2 evaluations"),
        ({"metric": "score", "patience": 2, "min_delta": 0.05}, [1, 2, 3, 4], 4, "after round 4 of 8"),
        ({"metric": "score", "patience": 1, "every": 2}, [2, 4, 6], 4, "did not improve in 1 evaluation"),
        ({"metric": "score", "patience": 1, "goal": "min"}, [1, 2], 1, "did not improve"),
        ({"metric": "score", "target": 0.705}, [1, 2, 3, 4], 4, "reached the target"),
    ],
)
def test_stopping(tmp_path, rules, evaluated, best, words):
    run = Run(tmp_path, Scripted, SITES, rounds=8, evaluate=rules).play(1).play()
    assert [record["round"] for record in run.records if "score" in record["metrics"]] == evaluated
    assert len(run.records) == evaluated[-1] and words in run.reason
    assert run.commits[-1].checkpoint.memo.get("best", {}).get("round") == best
    assert len(run.play().records) == evaluated[-1], "a restart just after the last commit trains no more"


@pytest.mark.parametrize(
    ("metric", "gain"), [("rmse", 1), ("RMSE", 1), ("Val_Loss", 1), ("errorRate", 1), ("mAP", -1), ("terrain_iou", -1)]
)
def test_an_error_is_known_by_its_name_in_any_case(metric, gain):
    assert Evaluate(metric=metric).gain(2, over=3) == gain


def test_stopping_on_what_the_task_does_not_report_fails(tmp_path):
    class Silent(Line):
        def train(self, model, data):
            pass

    with pytest.raises(FedgeError, match="must return it"):
        Run(tmp_path, Silent, SITES, evaluate={"loss_below": 1}).play()
    with pytest.raises(FedgeError, match="did you mean 'rmse'"):
        Run(tmp_path, Silent, SITES, evaluate={"metric": "rsme"}).play()


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("method.name = 'fedadm'", "did you mean 'fedadam'"),
        ("method = {name = 'fedprox', nu = 1}", "unknown key 'nu'"),
        ("method = {name = 'median', weighting = 'samples'}", "unknown key 'weighting'"),
        ("method.name = 'scaffold'\ntrain.optimizer = 'adam'", "plain SGD"),
        ("method.name = 'scaffold'\ntrain.momentum = 0.9", "no momentum"),
        ("method = {name = 'scaffold', max_share = 0.5}", "remove max_share"),
        ("method = {name = 'multi-krum', faulty = 2}\nagents.per_round = 6", "needs 7 agents"),
        ("method.name = 'median'\nagents.per_round = 2", "needs 3 agents"),
        ("method.max_share = 0.2\nagents.per_round = 4", "needs 5 agents"),
        ("method.name = 'gossip'\nagents.per_round = 4", "remove .agents. per_round"),
        ("method = {name = 'gossip', k = 4}", "two peers"),
        ("method = {name = 'gossip', topology = 'star'}", "ring, complete or"),
        ("evaluate.patience = 2", "need a metric"),
        ("evaluate = {patience = 2, metric = 'f1', every = 0}", "too late"),
        ("evaluate.min_delta = 0.1", "needs patience"),
        ("train.schedule = 'step'", "needs decay"),
        ("train.decay = 0.5", "other schedules take no decay"),
    ],
)
def test_what_cannot_work_is_refused(lines, words):
    with pytest.raises(BadInput, match=words):
        parse_job(f"name = 'j'\ntask = 't:T'\ndataset = 'd'\nrounds = 2\n{lines}".encode())


def test_the_quorum_rises_to_what_the_method_needs(tmp_path):
    run = Run(tmp_path, Line, SITES, rounds=1, method={"name": "median"}).play()
    assert [ask.who.quorum for ask in run.asks if ask.work.kind == "train"] == [3]
