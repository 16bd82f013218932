from itertools import pairwise

import torch
from torch import Tensor, nn


class Network(nn.Module):
    """A small 1-D CNN over raw windows, (batch, time, values)."""

    means: Tensor
    scales: Tensor

    def __init__(self, means: list[float], scales: list[float], width: int, classes: int, jitter: float) -> None:
        super().__init__()
        self._jitter = jitter
        self.register_buffer("means", torch.tensor(means), persistent=False)
        self.register_buffer("scales", torch.tensor(scales), persistent=False)
        # No BatchNorm: one wearer's statistics are not another's.
        self.body = nn.Sequential()
        for inputs, outputs in pairwise([len(means), width, 2 * width, 2 * width]):
            convolution = nn.Conv1d(inputs, outputs, 7, stride=2, padding=3)
            nn.init.kaiming_normal_(convolution.weight)
            self.body.extend([convolution, nn.ReLU()])
        self.head = nn.Linear(2 * width, classes)

    def forward(self, raw: Tensor) -> Tensor:
        scaled = (raw - self.means) / self.scales
        if self.training and self._jitter:
            # No two sensors are mounted or calibrated alike.
            gain, offset = self._jitter * torch.randn(2, len(raw), 1, raw.shape[2], device=raw.device)
            scaled = scaled * (1 + gain) + offset
        logits: Tensor = self.head(self.body(scaled.transpose(1, 2)).mean(2))
        return logits
