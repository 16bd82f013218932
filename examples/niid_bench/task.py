import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.ReLU())


class LeNet(fedge.Task):
    def model(self):
        head = nn.Sequential(nn.Linear(16 * 4 * 4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10))
        return nn.Sequential(block(1, 6), block(6, 16), nn.Flatten(), head).to(memory_format=torch.channels_last)

    def dataset(self, path, split):
        arrays = np.load(path / f"{split}.npz")
        return TensorDataset(torch.tensor(arrays["images"][:, None]) / 255, torch.tensor(arrays["labels"]).long())
