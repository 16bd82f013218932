from typing import Any

from pydantic import Field

from fedge.tasks.vision.params import Architecture, Size, VisionParams, with_model_of_weights


class Params(VisionParams):
    model: Architecture = "cnn"
    size: Size | None = None
    # Off unless asked for: a mirrored digit or road sign is another one.
    flip: bool = False
    holdout: float = Field(0, ge=0, lt=1)

    @classmethod
    def complete_job(cls, tables: dict[str, Any]) -> dict[str, Any]:
        return with_model_of_weights(tables)

    @property
    def image_size(self) -> tuple[int, int]:
        return self.size or ((64, 64) if self.model == "cnn" else (224, 224))
