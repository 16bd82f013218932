"""Work that loops, is only slow, or is withdrawn: what it holds up, and what it costs."""

import time

import numpy as np
import pytest

from support.commands import eventually

ALONE = {"agents": {"min": 1}, "rounds": 1}

SPINS = """
class Job(Adder):
    def train(self, model, data):
        while (self.path / "spin").exists():
            sum(range(100_000))
            time.sleep(0.01)
        return super().train(model, data)
"""


def spinning_job(fleet, **settings):
    (fleet.data("a") / "spin").touch()
    job = fleet.submit(SPINS, agents={"min": 1, "stall": 2}, rounds=1, **settings)
    fleet.until_reason(job, "round 1: 0 of 1 updates in; waiting for a, no step for")
    return job


@pytest.mark.slow
def test_a_worker_with_no_step_is_kept_and_holds_up_no_other_job_or_model(fleet):
    fleet.add_agents("a", warm_workers=1)
    job = spinning_job(fleet)
    (spinner,) = fleet.workers("a")
    other = fleet.finish(fleet.submit(name="other", **ALONE))
    fleet.fedge("model", "promote", other["id"])
    eventually((fleet.folder / "a/models/other/current.onnx").exists)
    assert spinner in fleet.workers("a")
    (fleet.data("a") / "spin").unlink()
    assert fleet.finish(job)["rounds"][0]["rejected"] == []


@pytest.mark.slow
def test_under_a_memory_limit_a_worker_with_no_step_gives_way(fleet):
    fleet.add_agents("a", memory="2GiB")
    spinning_job(fleet)
    other, most = fleet.submit(**ALONE), 0
    while fleet.show(other)["state"] != "completed":
        most = max(most, len(fleet.workers("a")))
        time.sleep(0.1)
    assert most == 1 and "gave way to other work" in fleet.log("a")


@pytest.mark.slow
def test_a_worker_with_no_step_is_left_out_and_ended_under_privacy_too(fleet):
    fleet.add_agents("a", "b", "c", "d")
    (fleet.data("d") / "spin").touch()
    job = fleet.submit(SPINS, rounds=10**6, agents={"stall": 3}, privacy={"secure_aggregation": True})
    said = []
    fleet.until(job, lambda view: said.append(view["reason"]) or "ending its worker" in fleet.log("d"), 180)
    fleet.until(job, lambda view: view["round"] >= 1)
    assert any("waiting for d, working" in each for each in said) and not any("d, no step" in each for each in said)


OWN_LOOPS = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, row):
        time.sleep(0.15)
        return torch.zeros(4), 0


class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 30

    def __iter__(self):
        return (Rows.read(row) for row in range(30))


Rows.read = Rows().__getitem__


class Job(Adder):
    def dataset(self, path, split):
        self.path = path
        return {"items": Rows(), "stream": Stream()}[self.params["data"]] if split == "train" else None

    def train(self, model, data):
        assert type(data) in (Rows, Stream)
        if self.round == 1:
            list(data) if type(data) is Stream else [data[row] for row in range(30)]
        elif self.round == 2:
            next(iter(torch.utils.data.DataLoader(data, 30, num_workers=1)))
        elif self.round == 3:
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(30):
                time.sleep(0.15)
                optimizer.step()
        else:
            with (self.path / "large").open("rb", buffering=0) as file:
                while file.read(1):
                    time.sleep(0.15)
        return super().train(model, data)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("data", "rounds"), [("items", 4), ("stream", 2)])
def test_reads_and_optimiser_steps_in_a_loop_of_ones_own_are_steps(fleet, data, rounds):
    # These loops use next to no CPU, so without steps each would be ended as stalled.
    fleet.add_agents("a")
    (fleet.data("a") / "large").write_bytes(bytes(30))
    job = fleet.finish(fleet.submit(OWN_LOOPS, params={"data": data}, rounds=rounds, agents={"min": 1, "stall": 2}))
    assert len(job["rounds"]) == rounds and "stalled" not in fleet.log("a")


LATE = """
class Job(Adder):
    def dataset(self, path, split):
        print("loading", split)
        while (path / "slow disk").exists():
            time.sleep(0.02)
        return super().dataset(path, split)

    def train(self, model, data):
        assert model.weight.grad is None
        if self.site().get("late_in") == self.round:
            model.weight.data += 1000
            model.weight.grad = torch.ones_like(model.weight)
            while True:
                try:
                    self.progress(1, 2)
                except Exception:
                    pass
                time.sleep(0.02)
        return super().train(model, data)
"""


@pytest.mark.slow
def test_a_device_that_is_late_keeps_its_worker_and_counts_again(fleet):
    fleet.add_agents("a", "b")
    (fleet.data("b") / "slow disk").touch()
    (fleet.data("a") / "gate-3").touch()
    fleet.site("b", late_in=4)
    job = fleet.submit(LATE, rounds=6, agents={"min": 1, "grace": 1}, evaluate={"every": 0}, params={"size": 300_000})
    fleet.until_reason(job, "round 3")
    (worker,) = fleet.workers("b")
    (fleet.data("b") / "slow disk").unlink()
    eventually(lambda: "training round" in fleet.log("b"))
    (fleet.data("a") / "gate-3").unlink()
    fleet.until(job, lambda view: view["round"] >= 3)
    assert fleet.workers("b") == [worker]
    counted = [each["round"] for each in fleet.finish(job)["rounds"] if "b" in each["agents"]]
    assert counted == [3, 5, 6] and fleet.log("b").count("loading train") == 1
    assert np.all(fleet.weights(job)["weight"] == 6)


@pytest.mark.slow
def test_withdrawn_work_that_comes_to_no_step_is_ended_after_the_stall_limit(fleet):
    fleet.add_agents("a", "b")
    (fleet.data("b") / "spin").touch()
    (fleet.data("a") / "gate").touch()
    job = fleet.submit(SPINS, rounds=10**6, agents={"min": 1, "grace": 0, "stall": 3})
    eventually(lambda: "training round" in fleet.log("a"))
    time.sleep(3)
    (spinner,) = fleet.workers("b")
    (fleet.data("a") / "gate").unlink()
    eventually(lambda: spinner not in fleet.workers("b"), 15)
    assert fleet.show(job)["round"] > 1


LOOPING_MODEL = """
class Job(Adder):
    def model(self):
        while True:
            sum(range(100_000))
            time.sleep(0.01)
"""


@pytest.mark.slow
def test_looping_models_hold_up_no_start_and_no_export(fleet, tmp_path):
    fleet.add_agents("a", warm_workers=8)
    good = fleet.finish(fleet.submit(**ALONE))["id"]
    for job in [fleet.submit(LOOPING_MODEL, **ALONE) for _ in range(5)]:
        fleet.until_reason(job, "first weights")
    fleet.fedge("model", "export", good, "-o", tmp_path / "model.onnx", timeout=90)
    new, most = fleet.submit(**ALONE), []
    fleet.until(new, lambda view: most.append(len(fleet.workers("coordinator"))) or view["state"] == "completed")
    assert max(most) == 3 and (tmp_path / "model.onnx").exists()


@pytest.mark.slow
def test_a_looping_model_fails_its_job_and_a_slow_one_does_not(fleet):
    fleet.add_agents("a")
    slow = """
    class Job(Adder):
        def model(self):
            for _ in range(0 if hasattr(self, "path") else 1000):
                sum(range(100_000))
                time.sleep(0.01)
            return super().model()
    """
    looping, honest = (fleet.submit(code, rounds=1, agents={"min": 1, "stall": 3}) for code in (LOOPING_MODEL, slow))
    fleet.finish(honest)
    assert "on the coordinator: job fault: its code showed no step" in fleet.finish(looping, "failed")["reason"]
    eventually(lambda: not fleet.workers("coordinator"), 5)
