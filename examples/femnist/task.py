import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.ReLU())


class Femnist(fedge.Task):
    def model(self):
        head = nn.Sequential(nn.Flatten(), nn.Linear(32 * 4 * 4, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 62))
        return nn.Sequential(block(1, 16), block(16, 32), head).to(memory_format=torch.channels_last)

    def dataset(self, path, split):
        arrays = np.load(path / f"{split}.npz")
        return TensorDataset(torch.tensor(arrays["images"][:, None]) / 255, torch.tensor(arrays["labels"]).long())
