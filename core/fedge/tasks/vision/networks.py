"""Backbones as named layers. The ResNets' names are those of timm and torchvision, so their weights load."""

import math
from collections import OrderedDict

from torch import Tensor, nn

# The blocks in each stage, and whether they are bottlenecks.
_RESNETS = {"resnet18": ((2, 2, 2, 2), False), "resnet50": ((3, 4, 6, 3), True)}
_LAST_SIDE = 4

Layers = OrderedDict[str, nn.Module]


def backbone(architecture: str, size: tuple[int, int], last_stride: int = 2) -> tuple[Layers, int]:
    """Layers that turn images into one row of features each, and the width of that row."""
    return _small_cnn(size) if architecture == "cnn" else _resnet(*_RESNETS[architecture], last_stride)


def _small_cnn(size: tuple[int, int]) -> tuple[Layers, int]:
    """Strided convolutions, until no side is over four."""
    layers, channels, sides = Layers(), 3, list(size)
    while max(sides) > _LAST_SIDE:
        width = min(16 * 2 ** len(layers), 128)
        stage = nn.Sequential(_conv(channels, width, 3, 2), nn.BatchNorm2d(width), nn.ReLU(inplace=True))
        layers[f"stage{len(layers) + 1}"] = stage
        channels, sides = width, [math.ceil(side / 2) for side in sides]
    layers["flatten"] = nn.Flatten()
    return layers, channels * math.prod(sides)


def _resnet(depths: tuple[int, ...], bottlenecks: bool, last_stride: int) -> tuple[Layers, int]:
    layers = Layers(conv1=_conv(3, 64, 7, 2), bn1=nn.BatchNorm2d(64), act1=nn.ReLU(inplace=True))
    layers["maxpool"], channels = nn.MaxPool2d(3, 2, 1), 64
    for stage, (depth, stride) in enumerate(zip(depths, (1, 2, 2, last_stride), strict=True)):
        blocks, width = nn.Sequential(), 64 * 2**stage
        for step in [stride] + [1] * (depth - 1):
            plan = (
                [(width, 1, 1), (width, 3, step), (4 * width, 1, 1)]
                if bottlenecks
                else [(width, 3, step), (width, 3, 1)]
            )
            blocks.append(_Residual(channels, plan, step))
            channels = plan[-1][0]
        layers[f"layer{stage + 1}"] = blocks
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    return layers, channels


class _Residual(nn.Module):
    def __init__(self, channels: int, plan: list[tuple[int, int, int]], stride: int) -> None:
        """`plan` gives the width, kernel and stride of each convolution."""
        super().__init__()
        self._depth, before = len(plan), channels
        for number, (width, kernel, step) in enumerate(plan, start=1):
            self.add_module(f"conv{number}", _conv(before, width, kernel, step))
            self.add_module(f"bn{number}", nn.BatchNorm2d(width))
            before = width
        # Each block starts as the identity, which steadies training from scratch.
        nn.init.zeros_(self.get_parameter(f"bn{self._depth}.weight"))
        self.downsample = nn.Sequential()
        if stride > 1 or before != channels:
            self.downsample.extend([_conv(channels, before, 1, stride), nn.BatchNorm2d(before)])

    def forward(self, images: Tensor) -> Tensor:
        branch = images
        for number in range(1, self._depth + 1):
            branch = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(branch))
            branch = (branch if number < self._depth else branch + self.downsample(images)).relu_()
        return branch


def _conv(channels: int, width: int, kernel: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
