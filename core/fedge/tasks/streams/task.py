import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedge.data.tables.cells import category_key
from fedge.errors import FedgeError
from fedge.facts import Alike
from fedge.pytorch.task import Task
from fedge.settings.schema import validate
from fedge.streams import Block, Channels, Group, Inputs, Step
from fedge.streams.group import drive
from fedge.tasks.streams.network import Network
from fedge.tasks.streams.params import Params
from fedge.tasks.streams.windows import cut_windows
from fedge.tensors.layout import Array

__all__ = ["Streams"]


class Streams(Task):
    """Classifies windows. A subclass may add groups in `channels`, and use them in `read`."""

    def __init__(self) -> None:
        ours = {key: value for key, value in self.params.items() if key in Params.model_fields}
        self._params = validate(Params, self.params if type(self) is Streams else ours, "job.toml: params")
        self._waited = 0.0

    def channels(self, inputs: Inputs, recording: Path) -> dict[str, Group]:
        """One recording's groups. fedge drives the first, which has the label."""
        params = self._params
        sensors = {name: inputs.sensor(recording, name, params.every.get(name, 1)) for name in params.inputs}
        return {"main": Group({**sensors, params.label: inputs.labels(recording, params.label)}, [params.label])}

    def read(self, step: Step, channels: Channels) -> dict[str, Array]:
        """For each of `[params] inputs`, a row for each index of the step."""
        return {name: step.rows(name) for name in self._params.inputs}

    def describe(self, path: Path) -> Any:
        widths: dict[str, int] = {}
        classes, sums = set(), []
        for windows, label in self._windows(path, "train", widths):
            classes.add(label)
            totals = windows.sum((0, 1), np.float64), np.einsum("ntv,ntv->v", windows, windows, dtype=np.float64)
            sums.append([np.full(windows.shape[2], windows[..., 0].size), *totals])
        if not sums:
            raise FedgeError(f"no labelled stretch is as long as a window, {self._params.window}; lower it in [params]")
        kinds = {name: f"{width} wide" for name, width in widths.items()}
        return {
            "inputs": Alike("input", kinds, "give it the same columns everywhere"),
            "classes": None if self._params.classes else classes,
            "sums": np.sum(sums, axis=0),
        }

    def model(self) -> nn.Module:
        rows, totals, squares = np.array(self.schema["sums"])
        means = totals / rows
        variances = squares / rows - means**2
        scales = np.sqrt(np.where(variances > 1e-13 * means**2, variances, 1))
        if len(self._classes) < 2:
            raise FedgeError(f"the input {self._params.label!r} has only one class in the whole fleet")
        return Network(means.tolist(), scales.tolist(), self._params.width, len(self._classes), self._params.jitter)

    def dataset(self, path: Path, split: str) -> TensorDataset | None:
        widths = {name: int(kind.split()[0]) for name, kind in self.schema["inputs"].items()}
        position = {category_key(name): index for index, name in enumerate(self._classes)}
        found = [(cut, position[label]) for cut, label in self._windows(path, split, widths) if label in position]
        if not found:
            return None
        targets = np.repeat([label for _, label in found], [len(cut) for cut, _ in found])
        return TensorDataset(torch.from_numpy(np.concatenate([cut for cut, _ in found])), torch.from_numpy(targets))

    def train(self, model: nn.Module, data: Any) -> dict[str, float]:
        waited, self._waited = self._waited, 0.0
        return super().train(model, data) | {"wait_seconds": waited}

    def example_input(self) -> Tensor:
        return torch.zeros(2, self._params.window, len(self.schema["sums"][0]))

    def export_metadata(self) -> dict[str, str]:
        return {
            "input": f"float32 (batch, {self._params.window}, values): raw rows, the inputs' columns side by side",
            "inputs": json.dumps(self.schema["inputs"]),
            "classes": json.dumps(self._classes),
            "output": "a logit for each class",
        }

    @property
    def _classes(self) -> list[str]:
        return self._params.classes or list(self.schema["classes"])

    def _windows(self, path: Path, split: str, widths: dict[str, int]) -> Iterator[tuple[Array, str]]:
        inputs, size = Inputs(path, self._params.deadline), self._params.window
        for recording in _recordings(path, split):
            try:
                pieces = self._pieces(Channels(self.channels(inputs, recording)), widths)
                yield from cut_windows(pieces, size, self._params.stride or size // 2)
            except FedgeError as error:
                raise FedgeError(f"recording {recording.name}: {error}") from None
        self._waited += inputs.waited

    def _pieces(self, channels: Channels, widths: dict[str, int]) -> Iterator[tuple[Block, str]]:
        """Each input must have the width in `widths`, where its first is noted."""
        wanted, label = set(map(category_key, self._params.classes)), ""
        for step in drive(channels):
            if self._params.label in step.changed:
                label = category_key(str(step[self._params.label]))
            if wanted and label not in wanted:
                continue
            columns = []
            for name, rows in self.read(step, channels).items():
                columns.append(values := np.asarray(rows, np.float32).reshape(step.end - step.start + 1, -1))
                if values.shape[1] != widths.setdefault(name, values.shape[1]):
                    raise FedgeError(f"the input {name!r} is {values.shape[1]} wide here but {widths[name]} elsewhere")
                if not np.isfinite(values).all():
                    raise FedgeError(f"the input {name!r} has NaN or infinity between {step.start} and {step.end}")
            yield Block(step.start, step.end, np.hstack(columns)), label


def _recordings(path: Path, split: str) -> list[Path]:
    """A split's sub-folders, or the split itself. With no train/, all but test/ is trained on."""
    if not path.is_dir():
        raise FedgeError("the dataset must be a folder, with a file for each input or a folder for each recording")
    if not (path / split).is_dir() and split == "test":
        return []
    root = path / split if (path / split).is_dir() else path
    return [folder for folder in sorted(root.glob("[!._]*")) if folder.is_dir() and folder != path / "test"] or [root]
