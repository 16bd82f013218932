import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fedge.settings.job import JobSettings
from fedge.settings.schema import AnyCase
from fedge.tasks.vision.params import Architecture, Size, VisionParams, with_model_of_weights

CLASSIFIER = "classifier"
_DECAY_EPOCHS = 40


class Params(VisionParams):
    model: Architecture = "resnet50"
    size: Size = (256, 128)
    pad: int = Field(10, ge=0, le=128)
    last_stride: int = Field(2, ge=1, le=2)
    embedding: int = Field(512, ge=2, le=8192)
    dropout: float = Field(0.5, ge=0, lt=1)
    backbone_lr_scale: float = Field(0.1, ge=0)
    pattern: str | None = Field(None, max_length=500)
    convention: Annotated[Literal["torchreid", "easyfl"], AnyCase] = "torchreid"

    @field_validator("pattern")
    @classmethod
    def _names_its_groups(cls, pattern: str | None) -> str | None:
        try:
            groups = re.compile(pattern).groupindex.keys() if pattern is not None else {"id"}
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}") from None
        if not groups or groups - {"id", "camera"}:
            raise ValueError(r"name its groups id and camera, as in '(?P<id>\d+)_cam(?P<camera>\d+)'")
        return pattern

    @classmethod
    def complete_job(cls, tables: dict[str, Any]) -> dict[str, Any]:
        """FedReID's settings where job.toml gives none. The classifier is private whatever it says."""
        model, train = tables.get("model", {}), tables.get("train", {})
        if not (isinstance(model, dict) and isinstance(train, dict) and isinstance(model.get("private", []), list)):
            return tables
        private = [*(pattern for pattern in model.get("private", []) if pattern != CLASSIFIER), CLASSIFIER]
        completed = {"model": model | {"private": private}, "train": _train_defaults(train) | train}
        return with_model_of_weights(tables) | completed

    def check_job(self, job: JobSettings) -> None:
        if job.train.batch_size < 2:
            raise ValueError("reid needs a batch_size of 2 or more, for the BatchNorm in its bottleneck")


def _train_defaults(train: dict[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"weight_decay": 5e-4}
    if str(train.get("optimizer", "sgd")).strip().lower() == "sgd":
        defaults |= {"lr": 0.05, "momentum": 0.9}
    if str(train.get("schedule", "step")).strip().lower() == "step":
        epochs = train["epochs"] if isinstance(train.get("epochs"), int) else 1
        defaults |= {"schedule": "step", "decay": 0.1, "decay_every": math.ceil(_DECAY_EPOCHS / max(epochs, 1))}
    return defaults
