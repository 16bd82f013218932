import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge


class Mlp(fedge.Task):
    def model(self):
        return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))

    def dataset(self, path, split):
        arrays = np.load(path / f"{split}.npz")
        return TensorDataset(torch.tensor(arrays["images"]).flatten(1) / 255, torch.tensor(arrays["labels"]).long())
