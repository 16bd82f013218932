import csv
from pathlib import Path


def write_sample(folder: Path) -> None:
    """scikit-learn's breast cancer data."""
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.csv").open("w", newline="") as file:
        rows = ([*row, data.target_names[label]] for row, label in zip(data.data.tolist(), data.target, strict=True))
        csv.writer(file).writerows([[*data.feature_names, "diagnosis"], *rows])
