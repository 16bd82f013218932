from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes


def write_sample(*folders: Path) -> None:
    """scikit-learn's diabetes patients, standardised, with one age group in each of `folders`."""
    features, target = (((a - a.mean(0)) / a.std(0)).astype(np.float32) for a in load_diabetes(return_X_y=True))
    for folder, rows in zip(folders, np.array_split(features[:, 0].argsort(kind="stable"), len(folders)), strict=True):
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "rows.npz", features=features[rows], progression=target[rows])
