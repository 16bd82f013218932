"""Images decoded once, as far as they fit."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from fedge.data.images.files import decode
from fedge.errors import FedgeError

# Decoded images that wait for their place in the cache.
_AT_ONCE = 64


class CachedImages(Dataset[tuple[Tensor, Tensor]]):
    """(uint8 pixels, label) of the files that can be read.

    The first ones stay in memory, and the rest are decoded each time. Every pass reads every image, so evicting
    one for another would gain nothing.
    """

    def __init__(self, paths: Sequence[Path], labels: Sequence[object], size: tuple[int, int], cache_bytes: int):
        self._size, self._paths, readable = size, list[Path](), list[object]()
        cache = torch.empty((min(len(paths), cache_bytes // (3 * math.prod(size))), *size, 3), dtype=torch.uint8)
        slots = cache.numpy()
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            run = threads.map if torch.get_num_threads() > 1 else map
            for start in range(0, len(paths), _AT_ONCE):
                decoded = run(lambda path: decode(path, size), paths[start : start + _AT_ONCE])
                for row, pixels in enumerate(decoded, start):
                    if pixels is None:
                        print(f"skipped {paths[row]}, which cannot be read as an image")
                        continue
                    if len(readable) < len(slots):
                        slots[len(readable)] = pixels
                    self._paths.append(paths[row])
                    readable.append(labels[row])
        self.cache = cache[: len(readable)]
        self.labels = torch.tensor(readable, dtype=torch.long)
        self.unreadable = len(paths) - len(readable)

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        if row < len(self.cache):
            return self.cache[row], self.labels[row]
        if (pixels := decode(self._paths[row], self._size)) is None:
            raise FedgeError("an image was removed or damaged while the job ran")
        return torch.tensor(pixels), self.labels[row]

    def require_some(self) -> None:
        if not self._paths:
            raise FedgeError(
                f"none of its {self.unreadable} images to train on can be read; they must be in a usual format such as "
                "JPEG or PNG, and any links must lead into the dataset or sandbox_readable"
            )

    def fastest(self) -> Dataset[tuple[Tensor, ...]]:
        """Plain tensors if all are cached, which the training loop batches in one step, and on the GPU."""
        return TensorDataset(self.cache, self.labels) if len(self.cache) == len(self) else self
