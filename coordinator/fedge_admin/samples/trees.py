import csv
from pathlib import Path

from sklearn.datasets import load_breast_cancer


def write_sample(*folders: Path) -> None:
    """scikit-learn's breast cancer data, dealt out among `folders`. Every fifth row of each is for testing."""
    data = load_breast_cancer()
    rows = [[*row, data.target_names[label]] for row, label in zip(data.data.tolist(), data.target, strict=True)]
    for number, folder in enumerate(folders):
        own = rows[number :: len(folders)]
        folder.mkdir(parents=True, exist_ok=True)
        for name, part in (("train", [row for at, row in enumerate(own) if at % 5]), ("test", own[::5])):
            with (folder / f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([[*data.feature_names, "diagnosis"], *part])
