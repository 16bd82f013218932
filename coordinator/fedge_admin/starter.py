"""New job folders, and sample data for them."""

import re
from pathlib import Path

from fedge.errors import BadInput
from fedge.text import suggest

TEMPLATES = Path(__file__).parent / "templates"


def create_job(folder: Path, template: str) -> list[str]:
    """Returns the names of the files. The job is named after its folder."""
    known = [path.name for path in TEMPLATES.iterdir() if (path / "job.toml").exists()]
    if template not in known:
        raise BadInput(f"there is no template {template!r}; {suggest(template, known)}")
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise BadInput(f"{folder} is not empty; give a new folder")
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.resolve().name).strip("._-")[:63] or template
    sources = sorted(path for path in (TEMPLATES / template).iterdir() if path.is_file())
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        (folder / source.name).write_text(re.sub(r'\Aname = ".*"', f'name = "{name}"', source.read_text()))
    return [source.name for source in sources]


def write_digits(folders: list[Path]) -> None:
    """scikit-learn's digits, dealt out over `folders`, each with a fifth held out in test.npz."""
    import numpy as np
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    shares = np.array_split(np.random.default_rng(0).permutation(len(labels)), len(folders))
    for folder, rows in zip(folders, shares, strict=True):
        folder.mkdir(parents=True, exist_ok=True)
        for split, chosen in (("test", rows[: len(rows) // 5]), ("train", rows[len(rows) // 5 :])):
            np.savez(folder / f"{split}.npz", pixels=(pixels[chosen] / 16).astype(np.float32), labels=labels[chosen])


def write_diabetes(folders: list[Path]) -> None:
    """scikit-learn's diabetes patients, standardised, with one age group in each of `folders`."""
    import numpy as np
    from sklearn.datasets import load_diabetes

    features, target = (((a - a.mean(0)) / a.std(0)).astype(np.float32) for a in load_diabetes(return_X_y=True))
    for folder, rows in zip(folders, np.array_split(features[:, 0].argsort(kind="stable"), len(folders)), strict=True):
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "rows.npz", features=features[rows], progression=target[rows])


SAMPLE_DATA = {"digits": write_digits, "gossip": write_diabetes}
