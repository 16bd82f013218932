import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge


class Digits(fedge.Task):
    def model(self):
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def dataset(self, path, split):  # split is "train" or "test"
        arrays = np.load(path / f"{split}.npz")
        return TensorDataset(torch.tensor(arrays["pixels"]), torch.tensor(arrays["labels"]))
