"""A dataset on this machine as samples to calibrate an int8 model on, and other samples to judge it on."""

import json
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedge.data.images.class_folders import class_of, split_roots
from fedge.data.images.files import images_in
from fedge.data.tables.reader import find_files
from fedge.errors import BadInput
from fedge.serving.onnx_model import OnnxModel
from fedge.serving.samples import Samples, classes_of, image_size, read_images, read_samples

_CALIBRATED, _JUDGED, _FEWEST = 256, 2048, 16
_MADE_UP = 8


def read_dataset(model: OnnxModel, path: Path) -> tuple[list[Samples], list[Samples]]:
    """To calibrate on, and to judge on: from the training and test data, or from two parts of all that there is."""
    train, test = _sources(model, path)
    if image_size(model) and train.is_dir():
        files, others = list(images_in(train)), list(images_in(test or train))
        first, second = _choose(len(files), len(others), test)
        calibrating = _images(model, train, [files[n] for n in first])
        return calibrating, _images(model, test or train, [others[n] for n in second])
    rows = _each(model, train)
    other_rows = _each(model, test) if test else rows
    first, second = _choose(len(rows), len(other_rows), test)
    return [_one(*rows[n]) for n in first], [_one(*other_rows[n]) for n in second]


def made_up(model: OnnxModel) -> list[Samples]:
    random, lengths = np.random.default_rng(0), json.loads(model.metadata.get("lengths", "{}"))
    feed = {}
    for port in model.inputs:
        shape = [size if isinstance(size, int) else lengths.get(size, _MADE_UP) for size in port.shape]
        # Only 0 and 1 are sure to be tokens, and a length is never 0.
        whole = random.integers(len(shape) < 2, 256 if port.dtype == np.uint8 else 2, shape)
        feed[port.name] = np.asarray(random.random(shape) if port.dtype.kind == "f" else whole, port.dtype)
    return [Samples([{}] * _MADE_UP, feed)]


def _sources(model: OnnxModel, path: Path) -> tuple[Path, Path | None]:
    if not path.is_dir():
        return path, None
    arrays = {file.stem.lower(): file for file in sorted(path.glob("*.np[yz]"))}
    if "train" in arrays or len(arrays) == 1:
        return (arrays["train"], arrays.get("test")) if "train" in arrays else (arrays.popitem()[1], None)
    if image_size(model):
        roots = split_roots(path)
        return roots["train"] or path, roots["test"]
    if "table" in model.metadata:
        return find_files(path)
    raise BadInput(
        f"{path} has no train.npz. A task's own dataset() is not run here, so save some of the model's inputs "
        f"({'; '.join(map(str, model.inputs))}) with numpy.savez, with their classes as `labels`, and name that file"
    )


def _choose(training: int, testing: int, test: Path | None) -> tuple[list[int], list[int]]:
    first = random.Random(0).sample(range(training), training)
    calibrated = min(_CALIBRATED, training if test else training // 2)
    second = random.Random(0).sample(range(testing), testing) if test else first[calibrated:]
    if min(calibrated, len(second)) < _FEWEST:
        raise BadInput(
            f"the dataset has {calibrated} samples to calibrate on and {len(second)} to judge on; each needs {_FEWEST}"
        )
    return first[:calibrated], second[:_JUDGED]


def _images(model: OnnxModel, root: Path, files: Sequence[Path]) -> list[Samples]:
    """With labels if every one is in the folder of a class that the model knows."""
    numbers = {name: number for number, name in enumerate(classes_of(model))}
    labels = {str(file): numbers.get(class_of(root / file.relative_to(root).parts[0])) for file in files}
    batches = list(read_images(model, files))
    if None in labels.values():
        return batches
    return [replace(each, labels=np.array([labels[place["file"]] for place in each.places])) for each in batches]


def _each(model: OnnxModel, path: Path) -> list[tuple[Samples, int]]:
    return [(batch, row) for batch in read_samples(model, path) for row in range(len(batch.places))]


def _one(batch: Samples, row: int) -> Samples:
    return batch.part(slice(row, row + 1))
