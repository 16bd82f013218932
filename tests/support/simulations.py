"""A job that really learns, for the simulator's tests."""

import numpy as np
from safetensors.numpy import load_file

# Its data is random, from the seed that the worker sets for each agent. Dropout and BatchNorm make it depend on all
# that a worker could carry over from one agent to the next.
LEARNER = """
from torch.utils.data import TensorDataset

class Job(fedge.Task):
    def model(self):
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 3))

    def dataset(self, path, split):
        inputs = torch.randn(2, self.params.get("items", 60), 8)[int(split == "test")]
        return TensorDataset(inputs, inputs[:, :3].argmax(1))
"""


def weights_of(result):
    """What a simulation with `out` exported."""
    assert result["state"] == "completed", result["reason"]
    return load_file(next(name for name in result["files"] if name.endswith(".safetensors")))


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], name)
