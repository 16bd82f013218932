"""The pool on a GPU."""

import numpy as np
import pytest
import torch

from fedge_admin.simulation import simulate
from support.jobs import write_job
from support.simulations import LEARNER, weights_of

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]

# Without dropout, whose random numbers differ on a GPU.
ON_EITHER = (
    LEARNER.replace("Dropout(0.1)", "Identity()")
    + """
    def evaluate(self, model, data):
        return super().evaluate(model, data) | {"on_gpu": next(model.parameters()).is_cuda}
"""
)


def test_workers_that_share_a_gpu_agree_with_the_cpu(tmp_path):
    settings = {"agents": {"per_round": 10}, "model": {"private": ["4.bias"]}, "params": {"items": 3000}}
    job = write_job(tmp_path / "job", ON_EITHER, rounds=5, **settings)
    cpu, gpu = (
        simulate(job, job, agents=30, split="dirichlet:1", workers=3, device=device, out=tmp_path / device)
        for device in ("cpu", "auto")
    )
    assert [result["rounds"][-1]["metrics"]["on_gpu"] for result in (cpu, gpu)] == [0, 1]
    for name, values in weights_of(cpu).items():
        np.testing.assert_allclose(weights_of(gpu)[name], values, atol=1e-4, err_msg=name)
