import json
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedge.data.images.class_folders import class_of, split_roots
from fedge.data.images.files import folders_in, images_in
from fedge.errors import FedgeError
from fedge.pytorch.task import Task
from fedge.seeds import derive_seed
from fedge.tasks.images.params import Params
from fedge.tasks.vision.cache import CachedImages
from fedge.tasks.vision.inputs import Prepare, example_pixels, input_metadata
from fedge.tasks.vision.networks import backbone
from fedge.tasks.vision.precision import with_default_precision


class Images(Task):
    new_tensors = ("head",)
    # By split: how many files were left out, and why.
    _skipped: Mapping[str, dict[str, float]] = {}

    def __init__(self) -> None:
        self._params = Params.model_validate(self.params)
        self.settings = with_default_precision(self.settings, self.device)

    def describe(self, path: Path) -> dict[str, set[str]]:
        folders = [folder for root in split_roots(path).values() if root for folder in folders_in(root)]
        if not (classes := {class_of(folder) for folder in folders if any(images_in(folder))}):
            raise FedgeError("the dataset has no images in class folders; lay it out as CLASS/ or train/CLASS/")
        return {"classes": classes}

    def model(self) -> nn.Module:
        if len(self.schema["classes"]) < 2:
            raise FedgeError("the devices have only one class between them; give each class a folder of its own")
        layers, width = backbone(self._params.model, self._params.image_size)
        head = nn.Linear(width, len(self.schema["classes"]))
        return nn.Sequential(OrderedDict(prepare=Prepare(self._params), **layers, head=head))

    def dataset(self, path: Path, split: str) -> Any:
        numbers = {name: number for number, name in enumerate(self.schema["classes"])}
        files = self._files(path, split)
        # A device that joined after the classes were agreed may have others.
        known = {file: numbers[name] for file, name in files.items() if name in numbers}
        images = CachedImages([*known], [*known.values()], self._params.image_size, self._params.cache_mib * 2**20)
        if split == "train" and known:
            images.require_some()
        skipped = {"unreadable": images.unreadable, "unknown_class": len(files) - len(known)}
        self._skipped = {**self._skipped, split: {reason: count for reason, count in skipped.items() if count}}
        return images.fastest()

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output, target, label_smoothing=self._params.label_smoothing)

    def train(self, model: nn.Module, data: Any) -> dict[str, float]:
        return super().train(model, data) | self._skipped["train"]

    def evaluate(self, model: nn.Module, data: Any) -> dict[str, float]:
        return super().evaluate(model, data) | self._skipped["test"]

    def example_input(self) -> Tensor:
        return example_pixels(self._params.image_size)

    def export_metadata(self) -> dict[str, str]:
        classes = json.dumps(self.schema["classes"])
        return input_metadata(self._params.image_size) | {"output": "logits, (batch, classes)", "classes": classes}

    def _files(self, path: Path, split: str) -> dict[Path, str]:
        """Each with its class."""
        roots = split_roots(path)
        root = roots[split] or (roots["train"] if self._params.holdout else None)
        files = {file: class_of(folder) for folder in (folders_in(root) if root else ()) for file in images_in(folder)}
        if roots["test"] or not root:
            return files

        def is_held_out(file: Path) -> bool:
            # By name, so that an image stays on its side as others come and go.
            return derive_seed(0, "holdout", file.relative_to(root).as_posix()) % 10**6 < self._params.holdout * 10**6

        return {file: name for file, name in files.items() if is_held_out(file) == (split == "test")}
