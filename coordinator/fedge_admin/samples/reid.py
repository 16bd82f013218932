from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image


def write_sample(folder: Path, people: int = 40, seed: int = 0) -> None:
    """Drawn figures in hat, shirt and trousers, before two cameras that differ in light. Half are trained on."""
    random = np.random.default_rng(seed)
    clothes = random.uniform(20, 235, (people, 3, 3))
    for person, camera, shot in product(range(people), (1, 2), range(4)):
        pixels = np.full((64, 32, 3), random.uniform(60, 200, 3))
        left = random.integers(4, 12)
        for rows, colour in zip((slice(2, 12), slice(12, 36), slice(36, 62)), clothes[person], strict=True):
            pixels[rows, left : left + 16] = colour
        pixels = pixels * (1.2 - 0.2 * camera) + random.normal(0, 8, pixels.shape)
        part = folder / ("train" if person % 2 else "query" if camera == 1 else "gallery")
        part.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(part / f"{person + 1:04}_c{camera}s1_{shot}.jpg")
