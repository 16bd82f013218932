import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge


class Diabetes(fedge.Task):
    def model(self):
        return nn.Linear(10, 1)

    def dataset(self, path, split):  # both splits are all the rows, to compare with their least-squares fit
        arrays = np.load(path / "rows.npz")
        return TensorDataset(torch.tensor(arrays["features"]), torch.tensor(arrays["progression"]))
