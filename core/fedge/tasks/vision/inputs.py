"""From raw pixels to a network's input. It is the model's first layer, so it works on batches, on their device."""

import json

import torch
from torch import Tensor, nn

from fedge.tasks.vision.params import VisionParams

# ImageNet's, which pretrained weights expect.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Prepare(nn.Module):
    """uint8 (batch, height, width, 3) to normalised floats, augmented while the model trains."""

    scale: Tensor
    shift: Tensor

    def __init__(self, params: VisionParams) -> None:
        super().__init__()
        self._params = params
        mean, deviation = torch.tensor(_MEAN), torch.tensor(_DEVIATION)
        self.register_buffer("scale", 1 / (255 * deviation), persistent=False)
        self.register_buffer("shift", -mean / deviation, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        params, scale = self._params, self.scale
        if self.training and (params.pad or params.flip):
            pixels = shift_and_flip(pixels, params.pad, params.flip)
        if self.training and params.jitter:
            scale = scale * _gains(len(pixels), params.jitter, pixels.device)
        images = pixels.float() * scale + self.shift
        if self.training and params.erase:
            images = erase(images, params.erase)
        # Channels stay last in memory, where convolutions are fastest.
        return images.permute(0, 3, 1, 2)


def shift_and_flip(pixels: Tensor, pad: int, flip: bool) -> Tensor:
    """For each image its own crop of the image padded with black, and half of them mirrored."""
    (batch, height, width, _), device = pixels.shape, pixels.device
    if pad:
        # Every possible crop as a view, so that choosing them is one copy of whole rows.
        padded = nn.functional.pad(pixels.flatten(2), (3 * pad, 3 * pad, pad, pad))
        crops = padded.unfold(1, height, 1).unfold(2, 3 * width, 3)
        top, left = torch.randint(2 * pad + 1, (2, batch), device=device)
        pixels = crops[torch.arange(batch, device=device), top, left].reshape(pixels.shape)
    return torch.where(torch.rand(batch, 1, 1, 1, device=device) < 0.5, pixels.flip(2), pixels) if flip else pixels


def erase(images: Tensor, chance: float) -> Tensor:
    """With that chance, a rectangle of 15% to 60% of each side becomes the mean colour."""
    batch, device = len(images), images.device

    def span(side: int) -> Tensor:
        length, place = torch.rand(2, batch, 1, device=device)
        length = 0.15 + 0.45 * length
        offsets = (torch.arange(side, device=device) + 0.5) / side - place * (1 - length)
        return torch.logical_and(offsets >= 0, offsets < length)

    rows = span(images.shape[1]) & (torch.rand(batch, 1, device=device) < chance)
    return images.masked_fill(rows[:, :, None, None] & span(images.shape[2])[:, None, :, None], 0)


def _gains(batch: int, jitter: float, device: torch.device) -> Tensor:
    """Another exposure for each image, and a quarter as much change in its white balance."""
    noise = (2 * torch.rand(batch, 1, 1, 4, device=device) - 1) * jitter
    return torch.mul(1 + noise[..., :1], 1 + noise[..., 1:] / 4)


def example_pixels(size: tuple[int, int]) -> Tensor:
    return torch.zeros((2, *size, 3), dtype=torch.uint8)


def input_metadata(size: tuple[int, int]) -> dict[str, str]:
    form = "uint8 RGB, (batch, height, width, 3): upright, and stretched to the size with a bilinear filter"
    return {"input": form, "size": json.dumps(size)}
