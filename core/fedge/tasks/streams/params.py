"""The `[params]` of a streams job."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedge.settings.schema import Name, Seconds, Settings


class Params(Settings):
    inputs: list[Name] = Field(min_length=1, max_length=32)
    label: Name = "labels"
    # Stretches with other labels are skipped. Default: every label.
    classes: list[str] = []
    # For a slower input in a file, how many indices a row covers.
    every: dict[str, Annotated[int, Field(ge=1)]] = {}
    window: int = Field(128, ge=8, le=65536)
    # Default: half a window.
    stride: int | None = Field(None, ge=1)
    width: int = Field(32, ge=1, le=1024)
    jitter: float = Field(0.1, ge=0, le=1)
    deadline: Annotated[Seconds, Field(gt=0)] = 30

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if len({*self.inputs, self.label}) <= len(self.inputs):
            raise ValueError("inputs and label must all have different names")
        if len(self.classes) == 1 or len(set(self.classes)) < len(self.classes):
            raise ValueError("classes needs two or more, all different")
        for name in self.every.keys() - set(self.inputs):
            raise ValueError(f"every names {name!r}, which is not in inputs")
        return self
