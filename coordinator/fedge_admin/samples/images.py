from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits


def write_sample(folder: Path) -> None:
    """scikit-learn's digits, as PNG files in one folder for each class."""
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype("uint8")).save(folder / str(label) / f"{number:04}.png")
