"""Long jobs, huge models and full disks."""

import numpy as np
import psutil
import pytest
from safetensors import safe_open

from support.commands import eventually
from support.disks import fill, small_disk
from support.fleet import Fleet


def footprint(fleet, name):
    process = psutil.Process(fleet.processes[name].pid)
    memory = sum(each.memory_info().rss for each in (process, *process.children()))
    disk = sum(path.stat().st_size for path in (fleet.folder / name).rglob("*") if path.is_file())
    return np.array([memory / 2**20, process.num_fds(), disk / 2**20])


@pytest.mark.slow
def test_a_thousand_rounds_level_off(fleet):
    fleet.add_agents("a", "b")
    for number in (300, 1000):
        (fleet.data("b") / f"gate-{number}").touch()
    job, seen = fleet.submit(rounds=1000, params={"size": 50_000}), []
    for number in (300, 1000):
        fleet.until_reason(job, f"round {number}: 1 of 2 updates in; waiting for b, step", 200)
        seen.append(np.array([footprint(fleet, name) for name in ("coordinator", "a")]))
        (fleet.data("b") / f"gate-{number}").unlink()
    # Keeping one payload a round would add 133 MiB. The history of rounds does grow, by under 1 kB each.
    assert np.all(seen[1] - seen[0] < [25, 4, 3]), seen
    assert np.all(fleet.weights(fleet.finish(job)["id"])["weight"] == 1000)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(psutil.virtual_memory().total < 12 * 2**30, reason="needs 12 GiB of memory")
def test_a_model_of_2_8_gb_with_a_tensor_over_2_gb(fleet, tmp_path):
    code = """
    class Job(Adder):
        def model(self):
            pattern = torch.arange(1000.0)
            return nn.ParameterDict({"huge": pattern.repeat(560_000), "large": pattern.repeat(140_000)})
    """
    fleet.add_agents("a")
    job = fleet.finish(fleet.submit(code, rounds=1, agents={"min": 1}), seconds=600)["id"]
    fleet.fedge("model", "export", job, "-o", tmp_path / "model.safetensors")
    with safe_open(tmp_path / "model.safetensors", "np") as file:
        for name, rows in (("huge", 560_000), ("large", 140_000)):
            assert np.all(file.get_tensor(name).reshape(rows, 1000) == np.arange(1, 1001, dtype=np.float32))
    for path in [tmp_path / "model.safetensors", *(tmp_path / "coordinator" / "blobs").glob("*/*")]:
        path.unlink()


@pytest.mark.slow
def test_a_full_disk_on_either_side_pauses_the_job(tmp_path):
    with small_disk(tmp_path / "coordinator"), small_disk(tmp_path / "a"), Fleet(tmp_path) as fleet:
        fleet.start("coordinator")
        fleet.add_agents("a", "b")
        (gate := fleet.data("a") / "gate-1").touch()
        job = fleet.submit(rounds=3, params={"size": 300_000})
        fleet.until_reason(job, "waiting for a, step")
        fill(tmp_path / "a" / "ballast")
        gate.unlink()
        fleet.until_reason(job, "a: declined: the disk is full")
        fill(tmp_path / "coordinator" / "ballast")
        (tmp_path / "a" / "ballast").unlink()
        assert fleet.until_reason(job, "lower [agents] per_round")["state"] == "paused"
        fleet.restart("coordinator")
        eventually(lambda: "disk is too full" in fleet.show(job)["reason"])
        (tmp_path / "coordinator" / "ballast").unlink()
        assert np.all(fleet.weights(fleet.finish(job)["id"])["weight"] == 3)
