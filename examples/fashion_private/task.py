import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge


class Linear(fedge.Task):
    """Noise is added to every weight, so a model with few of them does best."""

    def model(self):
        return nn.Linear(784, 10)

    def dataset(self, path, split):
        arrays = np.load(path / f"{split}.npz")
        pixels = torch.tensor(arrays["images"]).flatten(1) / 255
        return TensorDataset(pixels - pixels.mean(1, keepdim=True), torch.tensor(arrays["labels"]).long())
