"""What the author of a task is told when it fails, and what one device's wrong data may cost."""

import runpy

import numpy as np
import onnxruntime
import pytest
from torch import nn

from fedge.worker.faults import classify, users_traceback
from fedge.worker_messages import Request, Setup
from support.commands import run
from support.in_process import Given, Run
from support.jobs import write_job

TASK = """\
import argparse, numpy as np, torch
from fedge.pytorch.training.nested import call_model

def fail(data):
    {line}
"""


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("np.loadtxt(data / 'Alice.csv')", "is the dataset's path right"),
        ("open(data / 'Alice.csv')", "is the dataset's path right"),
        ("argparse.ArgumentParser().error('no data')", "if __name__ =="),
        ("np.loadtxt('Alice.txt')", "only what `include` lists"),
        ("call_model(torch.nn.Linear(8, 2), torch.ones(1, 9))", "the model does not fit the data"),
        ("torch.nn.Conv2d(3, 1, 1)(torch.ones(1, 1, 2, 2))", "the model does not fit the data"),
        ("torch.nn.CrossEntropyLoss()(torch.ones(1, 2), torch.tensor([7]))", "the model does not fit the data"),
    ],
)
def test_a_fault_gets_advice_and_only_its_authors_frames(tmp_path, line, advice):
    (job := tmp_path / "job").mkdir()
    (job / "task.py").write_text(TASK.format(line=line))
    with pytest.raises((OSError, RuntimeError, IndexError, SystemExit)) as raised:
        runpy.run_path(str(job / "task.py"))["fail"](tmp_path / "data")
    setup, error = Setup(str(job), str(tmp_path)), raised.value.with_traceback(raised.tb.tb_next)
    public = str(classify(error, setup))
    assert "at task.py:5" in public and advice in public and "Alice" not in public
    frames = [line.strip() for line in users_traceback(error, setup).splitlines() if line.startswith("  File")]
    assert frames == ['File "task.py", line 5, in fail']


def test_a_fault_outside_the_jobs_code_keeps_its_whole_traceback(tmp_path):
    with pytest.raises(OSError) as raised:
        np.loadtxt(tmp_path / "nothing")
    assert "numpy/" in users_traceback(raised.value, Setup(str(tmp_path), str(tmp_path)))


def test_a_device_that_began_with_the_wrong_data_does_not_spoil_the_export(tmp_path):
    class Narrow(Given):
        def model(self):
            return nn.Linear(2, 2)

    sites = {name: (np.ones((4, width), np.float32), [0, 1, 0, 1]) for name, width in (("a", 3), ("b", 2))}
    job = Run(tmp_path, Narrow, sites, present=lambda _: ["b"], rounds=1).play()
    blobs = {"schema": job.blobs(0)["schema"], "model": job.blobs()["model"]}
    _, exported = job.call("", Request("export", 1, {"metadata": {}}), blobs)
    assert onnxruntime.InferenceSession(exported.read()).get_inputs()[0].shape[1:] == [2]


def test_a_private_job_can_be_checked_and_is_not_simulated_on_too_few(tmp_path):
    code = """
    import argparse

    # As many scripts do on import.
    argparse.ArgumentParser().parse_args()

    class Job(fedge.Task):
        def model(self):
            return nn.Linear(2, 2)

        def dataset(self, path, split):
            return torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2))
    """
    job = write_job(tmp_path / "job", code, privacy={"epsilon": 4, "secure_aggregation": True})
    assert "ok  trained a round" in run("fedge", "check", job, "--dataset", job).stdout
    refused = run("fedge", "simulate", job, "--dataset", job, "--agents", 2, status=2)
    assert "a secure sum needs 3 agents" in refused.stderr
