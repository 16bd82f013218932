from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from fedge.data.images.files import images_in
from fedge.errors import FedgeError
from fedge.methods.fedreid import COSINE_DISTANCE
from fedge.pytorch.task import Task
from fedge.pytorch.training.batches import Batches
from fedge.reid import scores
from fedge.tasks.reid import data as reading
from fedge.tasks.reid.network import BOTTLENECK, Embedder, build
from fedge.tasks.reid.params import CLASSIFIER, Params
from fedge.tasks.vision.cache import CachedImages
from fedge.tasks.vision.inputs import example_pixels, input_metadata
from fedge.tasks.vision.precision import with_default_precision


class Reid(Task):
    new_tensors = (BOTTLENECK,)
    # By split: how many files were left out, and why.
    _skipped: Mapping[str, reading.Skipped] = {}

    def __init__(self) -> None:
        self._params = Params.model_validate(self.params)
        self.settings = with_default_precision(self.settings, self.device)

    def describe(self, path: Path) -> dict[str, int]:
        return {"identities": reading.count_identities(path, self._params)}

    def model(self) -> nn.Module:
        return build(self._params, self.local["identities"] if self.local else 2)

    def dataset(self, path: Path, split: str) -> Any:
        data, skipped = (reading.read_training if split == "train" else reading.read_test)(path, self._params)
        self._skipped = {**self._skipped, split: skipped}
        if not isinstance(data, CachedImages):
            return data
        self._images = len(data)
        return data.fastest()

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return nn.functional.cross_entropy(output, target, label_smoothing=self._params.label_smoothing)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        head = nn.ModuleList(model.get_submodule(name) for name in (BOTTLENECK, CLASSIFIER))
        optimizer, in_head = super().optimizer(head), set(head.parameters())
        rest = [parameter for parameter in model.parameters() if parameter not in in_head]
        optimizer.add_param_group({"params": rest, "lr": optimizer.defaults["lr"] * self._params.backbone_lr_scale})
        for group in optimizer.param_groups if self.settings.optimizer == "sgd" else ():
            group["nesterov"] = group["momentum"] > 0
        return optimizer

    def train(self, model: nn.Module, data: Any) -> dict[str, float]:
        # Only a simulation that joins sites gives more images than one of them has.
        if len(data) > self._images:
            raise FedgeError("each site numbers its own identities, so their data cannot be pooled")
        probe, _ = next(Batches(data, self.settings, self.device, model).shuffled(1))
        before = _outputs(model, probe)
        metrics = super().train(model, data)
        distance = 1 - nn.functional.cosine_similarity(before, _outputs(model, probe)).mean().item()
        return metrics | {COSINE_DISTANCE: min(max(distance, 0), 2)} | self._skipped["train"]

    def evaluate(self, model: nn.Module, data: Any) -> dict[str, float]:
        return self.evaluate_exported(self.export_model(model), data)

    def evaluate_exported(self, exported: nn.Module, data: Any) -> dict[str, float]:
        # A simulation may deal out the queries.
        gallery = (data.dataset if isinstance(data, Subset) else data).gallery  # type: ignore[union-attr]
        features, labels = embed(self, exported, data)
        gallery_features, gallery_labels = embed(self, exported, gallery.fastest())
        (ids, cameras), (gallery_ids, gallery_cameras) = labels.T, gallery_labels.T
        found = scores(features, ids, cameras, gallery_features, gallery_ids, gallery_cameras, self._params.convention)
        return found | self._skipped["test"]

    def distill(
        self, model: nn.Module, teachers: Iterator[nn.Module], path: Path, epochs: int, lr: float
    ) -> dict[str, float]:
        paths = list(images_in(path))
        images = CachedImages(paths, [0] * len(paths), self._params.size, self._params.cache_mib * 2**20)
        images.require_some()
        # An image's label is its row in the targets.
        images.labels = torch.arange(len(images))
        targets, count = torch.zeros(len(images), self._params.embedding), 0
        for teacher in teachers:
            targets += embed(self, Embedder(teacher, flip=False), images.fastest())[0]
            count += 1
        # As in evaluation, so that BatchNorm keeps the statistics of the sites' own cameras.
        student, targets = Embedder(model, flip=False).eval(), (targets / count).to(self.device)
        optimizer = torch.optim.SGD(student.parameters(), lr, momentum=0.9, nesterov=True)
        batches, total = Batches(images.fastest(), self.settings, self.device, student), 0.0
        for step, (pixels, rows) in enumerate(batches.shuffled(epochs * batches.per_epoch), start=1):
            losses = (student(pixels) - targets[rows]).square().sum(1)
            losses.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            total += losses.sum().item()
            self.progress(step, epochs * batches.per_epoch)
        return {"distill_loss": total / (epochs * len(images))}

    def example_input(self) -> Tensor:
        return example_pixels(self._params.size)

    def export_model(self, model: nn.Module) -> nn.Module:
        return Embedder(model, self._params.flip)

    def export_metadata(self) -> dict[str, str]:
        output = f"unit vectors, (batch, {self._params.embedding}); the larger their dot product, the more alike"
        return input_metadata(self._params.size) | {"output": output}


def embed(task: Task, embedder: nn.Module, images: Any) -> tuple[Tensor, Tensor]:
    """Features and labels, on the CPU."""
    batches, features, labels = Batches(images, task.settings, task.device, embedder), [], []
    for step, (pixels, label) in enumerate(batches.in_order(), start=1):
        features.append(_outputs(embedder, pixels))
        labels.append(label)
        task.progress(step, batches.per_epoch)
    return torch.cat(features).cpu(), torch.cat(labels).cpu()


@torch.no_grad()
def _outputs(model: nn.Module, pixels: Tensor) -> Tensor:
    outputs: Tensor = model.eval()(pixels)
    return outputs
