from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits


def write_sample(*folders: Path) -> None:
    """scikit-learn's digits, dealt out over `folders`, each with a fifth held out in test.npz."""
    pixels, labels = load_digits(return_X_y=True)
    shares = np.array_split(np.random.default_rng(0).permutation(len(labels)), len(folders))
    for folder, rows in zip(folders, shares, strict=True):
        folder.mkdir(parents=True, exist_ok=True)
        for split, chosen in (("test", rows[: len(rows) // 5]), ("train", rows[len(rows) // 5 :])):
            np.savez(folder / f"{split}.npz", pixels=(pixels[chosen] / 16).astype(np.float32), labels=labels[chosen])
