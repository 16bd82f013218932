"""Which runner serves a job."""

import pytest
import tomli_w

from fedge.errors import BadInput
from fedge.job import parse_job
from fedge.method_names import METHODS
from fedge.methods import FedAvg, Method
from fedge.settings.runners import NETWORK_RUNNER, TREE_RUNNER
from fedge.worker.choice import choose_runner
from fedge.worker_messages import Fault, Report, Request, Setup, WorkFailed


class Counter:
    def __init__(self, setup, progress):
        pass

    def run(self, request, inputs, outputs):
        return Report(samples=7)


class Counting(FedAvg):
    runner = f"{__name__}:Counter"
    formats = (*Method.formats, "tally")


class Forgetful(FedAvg):
    kind_of_model = "tallies"


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setitem(METHODS, "counting", Counting)
    monkeypatch.setitem(METHODS, "forgetful", Forgetful)


def job_text(method, task="table"):
    tables = {"method": {"name": method}, "params": {"label": "y"}}
    return tomli_w.dumps({"name": "j", "task": task, "dataset": "d", "rounds": 1, **tables}).encode()


@pytest.mark.parametrize(
    ("task", "method", "runner"),
    [("table", "fedavg", NETWORK_RUNNER), ("table", "trees", TREE_RUNNER), ("task:Mine", "fedavg", NETWORK_RUNNER)],
)
def test_the_task_names_the_runner_for_each_kind_of_model(task, method, runner):
    assert parse_job(job_text(method, task)).runner == runner


@pytest.mark.parametrize(
    ("method", "words"), [("trees", "trees need task = 'table'"), ("forgetful", "must name its own runner")]
)
def test_a_kind_of_model_that_the_task_lacks_is_refused(method, words):
    with pytest.raises(BadInput, match=words):
        parse_job(job_text(method, "task:Mine"))


def test_a_method_may_bring_its_own_runner(tmp_path):
    (tmp_path / "job.toml").write_bytes(text := job_text("counting"))
    worker = choose_runner(Setup(str(tmp_path), str(tmp_path)), print)
    assert worker.run(Request("train"), {}, {}).samples == 7
    assert not parse_job(text).method.trains_a_network


def test_a_runner_that_cannot_start_fails_requests_until_it_can(tmp_path):
    (tmp_path / "job.toml").write_bytes(job_text("from_a_later_version"))
    worker = choose_runner(Setup(str(tmp_path), str(tmp_path)), print)
    with pytest.raises(WorkFailed, match="upgrade it") as raised:
        worker.run(Request("train"), {}, {})
    assert raised.value.fault == Fault.UNFIT
    (tmp_path / "job.toml").write_bytes(job_text("counting"))
    assert worker.run(Request("train"), {}, {}).samples == 7
