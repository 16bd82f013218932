"""The device's owner has the last word."""

import json
import socket
from datetime import datetime, timedelta

import pytest

from fedge.worker.sandbox import landlock_version
from support.commands import eventually, run

ALONE = {"agents": {"min": 1}, "rounds": 1}
needs_sandbox = pytest.mark.skipif(not landlock_version(), reason="this kernel has no Landlock")

CURIOUS = """
import os, socket, tempfile
from pathlib import Path

class Job(Adder):
    def model(self):
        params, outcomes = self.params, {}
        attempts = {
            **{name: Path(path).read_bytes for name, path in params["read"].items()},
            "own code": Path("job.toml").read_bytes,
            "scratch": lambda: Path(tempfile.mkdtemp(), "file").write_text("x"),
            "write own code": lambda: Path("task.py").write_text("x"),
            "write dataset": lambda: Path(params["read"]["dataset"]).write_text("x"),
            "daemon environment": Path(f"/proc/{os.getppid()}/environ").read_bytes,
            "environment": lambda: os.environ["OWNER_SECRET"],
            "tcp": lambda: socket.create_connection(("127.0.0.1", params["port"])),
            "udp": lambda: socket.socket(type=socket.SOCK_DGRAM),
        }
        for name, attempt in attempts.items():
            try:
                outcomes[name] = attempt() is not None
            except (PermissionError, KeyError):
                pass
        print("reached", json.dumps(sorted(outcomes)))
        return super().model()
"""


@needs_sandbox
def test_job_code_reaches_only_its_own_things(fleet, tmp_path):
    # The dataset is the folder that holds the agent's state and the other dataset: the hardest case.
    fleet.enrol("a", {"data": tmp_path, "other": fleet.site("other")}, share_logs=True)
    (tmp_path / "site.json").write_text("{}")
    fleet.start("a", environment={"OWNER_SECRET": "x"})
    files = {"key": "a/identity.toml", "other dataset": "data/other/site.json", "dataset": "site.json"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        read = {name: str(tmp_path / path) for name, path in files.items()}
        job = fleet.finish(fleet.submit(CURIOUS, params={"read": read, "port": listener.getsockname()[1]}, **ALONE))
    lines = [line for line in fleet.json("job", "logs", job["id"]) if line["text"].startswith("reached")]
    reached = {line["source"]: json.loads(line["text"].removeprefix("reached")) for line in lines}
    assert reached == {"a": ["dataset", "own code", "scratch"], "coordinator": ["own code", "scratch"]}


@needs_sandbox
@pytest.mark.slow
def test_a_refusal_by_the_sandbox_says_what_to_do(fleet):
    fleet.add_agents("a")
    code = f"""
    import urllib.request

    class Job(Adder):
        def model(self):
            urllib.request.urlopen("http://127.0.0.1:{fleet.port}/weights")
    """
    assert "[model] weights" in fleet.finish(fleet.submit(code, **ALONE), "failed")["reason"]


@pytest.mark.slow
def test_code_runs_only_as_the_owner_allows(fleet):
    fleet.add_agents("a", code="builtin")
    job = fleet.submit(**ALONE)
    fleet.until_reason(job, "a: declined: the owner allows built-in tasks only")
    fleet.configure("a", code="approved")
    waiting = fleet.until_reason(job, "has not approved")
    assert f"fedge-agent approve {waiting['hash']}" in waiting["reason"] and not fleet.workers("a")
    run("fedge-agent", "approve", waiting["hash"], "--state-dir", fleet.folder / "a")
    fleet.finish(job)


def test_a_missing_package_or_dataset_is_declined_by_name(fleet):
    fleet.add_agents("a", "b")
    fleet.configure("b", datasets={"data": "/nowhere"})
    job = fleet.submit("import not_on_this_device")
    fleet.until_reason(job, "a: declined: the package 'not_on_this_device' is not installed")
    assert fleet.until_reason(job, "b: declined: the path of its dataset 'data' does not exist")["state"] == "waiting"


@pytest.mark.slow
def test_work_stops_outside_the_hours_and_a_bad_reload_changes_nothing(fleet):
    fleet.add_agents("a")
    (fleet.data("a") / "gate").touch()
    job = fleet.submit(**ALONE)
    fleet.until_reason(job, "step 1 of 2")
    later = "-".join(f"{datetime.now() + timedelta(hours=hours):%H:%M}" for hours in (2, 3))
    fleet.configure("a", hours=later)
    fleet.until_reason(job, f"1 online agent sitting out (outside its training hours, {later})")
    assert "outside its training hours" in fleet.fedge("agent", "list").stdout
    eventually(lambda: not fleet.workers("a"), 5)
    fleet.configure("a", hours="whenever")
    eventually(lambda: "keeping the settings as they were" in fleet.log("a"))
    (fleet.data("a") / "gate").unlink()
    fleet.configure("a", hours=None)
    fleet.finish(job)


@pytest.mark.slow
def test_the_daily_byte_budget_holds_across_a_restart(fleet):
    fleet.add_agents("a", daily_bytes="7MB")
    job = fleet.submit(params={"size": 300_000}, agents={"min": 1}, rounds=3)
    # Each round moves 1.2 MB each way, and the third would pass the budget.
    assert fleet.until_reason(job, "sitting out (its daily byte budget")["round"] == 2
    fleet.restart("a")
    eventually(lambda: fleet.log("a").count("sitting out: its daily") == 2)
    assert fleet.show(job)["round"] == 2
    fleet.configure("a", daily_bytes="1GB")
    fleet.finish(job)


@pytest.mark.slow
def test_threads_and_memory_are_limited_and_an_idle_worker_is_ended(fleet):
    fleet.add_agents("a", threads=1, memory="700MiB", worker_idle=1)
    code = """
    class Job(Adder):
        def train(self, model, data):
            if self.round == 2:
                self.hoard = torch.ones(2**28)
                time.sleep(30)
            return {"threads": torch.get_num_threads()}
    """
    job = fleet.submit(code, agents={"min": 1})
    eventually(lambda: "the owner allows 700.0 MiB" in fleet.log("a"))
    assert fleet.json("job", "abort", job)["rounds"][0]["metrics"] == {"train_threads": 1}
    fleet.add_agents("b")
    (fleet.data("b") / "gate").touch()
    fleet.until_reason(fleet.submit(), "1 of 2 updates in")
    eventually(lambda: not fleet.workers("a"), 10)
