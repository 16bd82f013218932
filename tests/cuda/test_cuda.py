"""What needs a GPU. `make test-cuda` runs it."""

import subprocess

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, TensorDataset

import fedge
from fedge.settings.job import Train
from fedge_admin.starter import create_job, write_sample
from support.commands import eventually, run

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]

CLASSIFIER = """
from torch.utils.data import TensorDataset

class Job(fedge.Task):
    def model(self):
        return nn.Sequential(nn.Conv1d(1, 8, 3), nn.BatchNorm1d(8), nn.Tanh(), nn.Flatten(), nn.Linear(112, 2))

    def dataset(self, path, split):
        print("on", self.device.type)
        inputs = torch.randn(512, 1, 16)
        data = TensorDataset(inputs, (inputs.sum((1, 2)) > 0).long())
        return [data[row] for row in range(len(data))] if self.params.get("one_by_one") else data
"""


def gpu_memory_mib():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0])


def test_a_mixed_fleet_agrees_with_a_cpu_fleet_and_gives_the_gpu_back(fleet):
    fleet.add_agents("a", "b", device="cpu", share_logs=True)
    on_cpu = fleet.weights(fleet.finish(fleet.submit(CLASSIFIER, rounds=3))["id"])
    before = gpu_memory_mib()
    fleet.configure("a", device="auto")
    eventually(lambda: fleet.agents()["a"]["device"] == "auto")
    job = fleet.finish(fleet.submit(CLASSIFIER, rounds=3))["id"]
    printed = {(line["source"], line["text"]) for line in fleet.client.call("ReadLogs", job=job)}
    assert {("a", "on cuda"), ("b", "on cpu")} <= printed
    for name, tensor in fleet.weights(job).items():
        np.testing.assert_allclose(tensor, on_cpu[name], atol=2e-3)
    eventually(lambda: gpu_memory_mib() <= before, 20)
    assert "trains on NVIDIA" in run("fedge-agent", "doctor", "--state-dir", fleet.folder / "a").stdout


def test_mixed_precision_with_loader_workers_learns(fleet):
    fleet.add_agents("a", "b", device="cuda:0")
    train = {"mixed_precision": True, "loader_workers": 2, "lr": 0.1, "epochs": 2}
    job = fleet.finish(fleet.submit(CLASSIFIER, rounds=4, train=train, params={"one_by_one": True}))
    assert job["rounds"][-1]["metrics"]["accuracy"] > 0.9


class Rows(Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, row):
        return torch.ones(4), row % 2


@pytest.mark.parametrize("mixed_precision", [False, True])
@pytest.mark.parametrize("data", [Rows(), TensorDataset(torch.ones(256, 4), torch.arange(256) % 2)])
def test_no_step_waits_for_the_gpu(data, mixed_precision):
    class Job(fedge.Task):
        model = dataset = None
        settings, device = Train(batch_size=8, mixed_precision=mixed_precision), torch.device("cuda")

        def progress(self, step, steps):
            torch.cuda.set_sync_debug_mode("error" if step < steps else "default")

    assert Job().train(torch.nn.Linear(4, 2).cuda(), data)["loss"] > 0


def test_the_images_task_learns_in_its_default_precision(fleet):
    write_sample("images", fleet.data("digits"))
    for name in "ab":
        fleet.enrol(name, {"images": fleet.data("digits")}, device="cuda")
        fleet.start(name)
    create_job(fleet.folder / "job", "images")
    job = fleet.json("job", "submit", fleet.folder / "job", "--wait")
    assert job["rounds"][-1]["metrics"]["accuracy"] > 0.9
