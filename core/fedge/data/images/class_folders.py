"""Where a dataset's class folders are, and which class each is."""

import unicodedata
from pathlib import Path

from fedge.data.images.files import find_folder, folders_in
from fedge.errors import FedgeError

_TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")


def split_roots(path: Path) -> dict[str, Path | None]:
    """Where each split's class folders are."""
    train, test = find_folder(path, "train", "training"), find_folder(path, *_TEST_FOLDERS)
    # Beside other class folders, a `train` or `valid` that has no folders inside is a class too.
    if train and folders_in(train):
        return {"train": train, "test": test}
    if train and test:
        raise FedgeError("the training folder has no class folders; lay the images out as train/CLASS/")
    if test and folders_in(test):
        raise FedgeError("the dataset has a test folder and no train folder; move the other classes into train/")
    return {"train": path, "test": None}


def class_of(folder: Path) -> str:
    """The same on every device, however its file system or its owner spells it."""
    return unicodedata.normalize("NFC", folder.name.strip().lower())
