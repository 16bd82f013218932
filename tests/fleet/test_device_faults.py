"""What a device says when its data, or the agent itself, is at fault, and how it comes back."""

import asyncio
from pathlib import Path

import pytest

from fedge.worker.process import Worker
from fedge.worker_messages import Fault, Request, Setup, WorkFailed
from support.commands import eventually
from support.jobs import write_job

READER = """
import functools

@functools.cache
def how(path):
    return (path / "how").read_text()

class Rows(torch.utils.data.Dataset):
    def __init__(self, path):
        self.how = how(path)

    def __len__(self):
        return 0 if self.how == "empty" else 4

    def __getitem__(self, row):
        if self.how in ("item", "item in a child"):
            raise ValueError("Alice")
        return torch.zeros(4), torch.zeros(1)

class Job(Adder):
    def describe(self, path):
        if how(path) == "describe":
            raise KeyError("Alice")

    def dataset(self, path, split):
        self.path = path
        if how(path) == "dataset":
            raise ValueError("Alice")
        return Rows(path)

    def train(self, model, data):
        if data.how == "file":
            (self.path / "Alice.csv").read_text()
        list(torch.utils.data.DataLoader(data, num_workers=int(data.how == "item in a child")))
        assert data.how != "bug"
        return {}
"""


def test_unreadable_data_is_a_data_fault_and_is_read_afresh_by_the_same_worker(tmp_path):
    (data := tmp_path / "data").mkdir()
    job, model = write_job(tmp_path / "job", READER), tmp_path / "model"
    lines = ["", *(job / "task.py").read_text().splitlines()]

    async def scenario():
        worker = Worker(Setup(str(job), str(tmp_path / "scratch"), "a", str(data)), print)

        async def train(how):
            (data / "how").write_text(how)
            if not model.exists():
                await worker.call(Request("initialise"), {}, {"result": model})
            outputs = {name: tmp_path / name for name in ("result", "kept")}
            return await worker.call(Request("train", 1), {"model": model}, outputs)

        try:
            for how in ("dataset", "describe", "item", "item in a child", "file", "empty"):
                with pytest.raises(WorkFailed, match=r"^data fault: ") as raised:
                    await train(how)
                said = str(raised.value)
                assert raised.value.fault == Fault.DATA and "Alice" not in said and worker.is_alive
                place = said.partition("task.py:")[2].partition(" ")[0]
                assert "zero training samples" in said if how == "empty" else "Alice" in lines[int(place)]
            with pytest.raises(WorkFailed, match=r"^job fault: AssertionError"):
                await train("bug")
        finally:
            worker.close()

    asyncio.run(scenario())


@pytest.mark.slow
def test_a_table_that_is_replaced_comes_back_to_a_trees_job(fleet):
    table = "x,y\n" + "".join(f"{row},{row % 2}\n" for row in range(40))
    for name, text in (("a", table), ("b", "")):
        (path := fleet.folder / f"{name}.csv").write_text(text)
        fleet.enrol(name, {"data": path})
        fleet.start(name)
    fleet.wait_until_online("a", "b")
    job = fleet.submit(task="table", method={"name": "trees"}, params={"label": "y"}, agents={"min": 1}, rounds=10**5)
    eventually(lambda: "data fault: " in fleet.log("b"))
    # By a rename, which puts it outside the sandbox of the worker that met the empty one.
    (fleet.folder / "new.csv").write_text(table)
    (fleet.folder / "new.csv").replace(fleet.folder / "b.csv")
    fleet.until(job, lambda view: view["rounds"] and "b" in view["rounds"][-1]["agents"])


@pytest.fixture
def buggy(fleet):
    """A fleet whose agent `a` has a bug."""
    fleet.enrol("a", {"data": fleet.site("a")})
    fleet.start("a", environment={"PYTHONPATH": str(Path(__file__).parents[1] / "support" / "buggy")})
    yield fleet
    # The fleet's own check allows no traceback.
    fleet.stop("a")
    fleet.log_file("a").write_text("")


def is_reported(fleet, *command):
    said = fleet.fedge(*command, "--json").stdout
    assert "Alice" not in said
    return "system fault: an unexpected KeyError in the agent" in said


def test_an_unexpected_exception_in_an_assignment_is_logged_and_reported(buggy):
    job = buggy.submit(agents={"min": 1})
    eventually(lambda: is_reported(buggy, "job", "logs", job))
    assert "Traceback" in buggy.log("a")


@pytest.mark.slow
def test_an_unexpected_exception_in_a_models_trial_is_logged_and_reported(buggy):
    buggy.add_agents("b")
    job = buggy.finish(buggy.submit(name="model", rounds=1, agents={"min": 1}))
    buggy.fedge("model", "promote", job["id"])
    eventually(lambda: is_reported(buggy, "model", "show", "model"))
    assert "model model: a fault in fedge\n  | Traceback" in buggy.log("a")
