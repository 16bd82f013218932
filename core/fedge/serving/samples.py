"""Users' files as batches for an exported model, read by the very code that read them for training."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge.errors import BadInput, FedgeError
from fedge.onnx_files.session import Feed
from fedge.serving.onnx_model import OnnxModel
from fedge.text import listing

_IMAGES_AT_ONCE = 16
_VALUES_AT_ONCE = 2**20
_LABEL_NAMES = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class Samples:
    # For each: its "file" and, unless it is the whole file, its "line" or "row".
    places: Sequence[dict[str, Any]]
    feed: Feed
    # The positions of their classes, where the file has them.
    labels: NDArray[Any] | None = None

    def part(self, rows: slice) -> "Samples":
        feed = {name: array[rows] if array.ndim else array for name, array in self.feed.items()}
        return Samples(self.places[rows], feed, None if self.labels is None else self.labels[rows])


def image_size(model: OnnxModel) -> tuple[int, int] | None:
    """The height and width, if the model takes pixels as the tasks `images` and `reid` do."""
    match model.inputs[0].shape:
        case (_, int(height), int(width), 3) if len(model.inputs) == 1 and model.inputs[0].dtype == np.uint8:
            return height, width
    return None


def classes_of(model: OnnxModel) -> list[str]:
    """Empty unless the metadata names a class for each value of the model's one output."""
    try:
        classes = json.loads(model.metadata.get("classes", ""))
    except ValueError:
        return []
    fits = isinstance(classes, list) and [port.shape[1:] for port in model.outputs] == [(len(classes),)]
    return list(map(str, classes)) if fits else []


def read_samples(model: OnnxModel, path: Path) -> Iterator[Samples]:
    """One file's. Raises BadInput if the model cannot take it."""
    with path.open("rb") as file:
        is_array = file.read(6) == b"\x93NUMPY" or path.suffix.lower() in (".npy", ".npz")
    if is_array:
        return _in_batches(_arrays(model, path))
    if image_size(model):
        return read_images(model, [path])
    if "table" in model.metadata:
        return _in_batches(_table(model, path))
    raise BadInput(f"{path} is not a NumPy file. {_takes(model)}")


def read_images(model: OnnxModel, paths: Sequence[Path]) -> Iterator[Samples]:
    """Those that can be read. Raises BadInput if none can."""
    from fedge.data.images.files import decode

    size, found = image_size(model), False
    assert size
    for start in range(0, len(paths), _IMAGES_AT_ONCE):
        decoded = {path: decode(path, size) for path in paths[start : start + _IMAGES_AT_ONCE]}
        if readable := {path: pixels for path, pixels in decoded.items() if pixels is not None}:
            found = True
            places = [{"file": str(path)} for path in readable]
            yield Samples(places, {model.inputs[0].name: np.stack([*readable.values()])})
    if not found:
        raise BadInput(f"{listing(map(str, paths))} cannot be read as JPEG, PNG, BMP, GIF, PPM, TIFF or WebP")


def _table(model: OnnxModel, path: Path) -> Samples:
    from fedge.data.tables.unlabelled import read_inputs

    try:
        inputs, unit, numbers = read_inputs(path, model.metadata)
    except FedgeError as error:
        raise BadInput(str(error)) from None
    return Samples([{"file": str(path), unit: number} for number in numbers], {model.inputs[0].name: inputs})


def _arrays(model: OnnxModel, path: Path) -> Samples:
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise BadInput(f"{path} is not a whole NumPy file of numbers; write it with numpy.save or savez") from None
    names = [port.name for port in model.inputs]
    label = next((name for name in _LABEL_NAMES if name in arrays and name not in names and len(arrays) > 1), None)
    labels = arrays.pop(label) if label else None
    if len(arrays) == len(names) == 1:
        arrays = dict(zip(names, arrays.values(), strict=True))
    if not arrays.keys() >= set(names):
        raise BadInput(f"{path} has {listing(filter(None, arrays), 8) or 'no named arrays'}. {_takes(model)}")
    feed = {}
    for port in model.inputs:
        try:
            array = port.convert(arrays[port.name])
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None
        # One sample may come without its batch axis.
        feed[port.name] = array if array.ndim == len(port.shape) else array[None]
        if not port.fits(feed[port.name].shape):
            raise BadInput(f"{path} has an array of shape {array.shape}. {_takes(model)}")
    if len(rows := {len(array) for array in feed.values() if array.ndim}) != 1 or not (number := rows.pop()):
        raise BadInput(f"{path}: every input needs the same number of samples, and at least one")
    are_classes = labels is not None and labels.dtype.kind in "iub" and labels.size == number
    places = [{"file": str(path), "row": row} for row in range(1, number + 1)]
    return Samples(places, feed, labels.reshape(number) if labels is not None and are_classes else None)


def _in_batches(whole: Samples) -> Iterator[Samples]:
    values = sum(array.size for array in whole.feed.values()) / len(whole.places)
    size = int(np.clip(_VALUES_AT_ONCE // max(values, 1), 1, 64))
    return (whole.part(slice(start, start + size)) for start in range(0, len(whole.places), size))


def _takes(model: OnnxModel) -> str:
    form = "a .npy file" if len(model.inputs) == 1 else "a .npz file with those names"
    return f"The model takes {'; '.join(map(str, model.inputs))}: prepared as its task's dataset() does, in {form}"
