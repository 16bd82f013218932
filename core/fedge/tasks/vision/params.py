"""The `[params]` that both image tasks take."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fedge.settings.schema import AnyCase, Settings


def _plain(name: object) -> object:
    return name.replace("-", "").replace("_", "") if isinstance(name, str) else name


def _pair(size: Any) -> Any:
    return size.lower().split("x") if isinstance(size, str) else (size, size) if isinstance(size, int) else size


Architecture = Annotated[Literal["cnn", "resnet18", "resnet50"], BeforeValidator(_plain), AnyCase]
_Side = Annotated[int, Field(ge=8, le=1024)]
# Height and width, written as 64, [256, 128] or "256x128".
Size = Annotated[tuple[_Side, _Side], BeforeValidator(_pair)]


class VisionParams(Settings):
    flip: bool = True
    pad: int = Field(0, ge=0, le=128)
    jitter: float = Field(0, ge=0, lt=1)
    erase: float = Field(0, ge=0, le=1)
    label_smoothing: float = Field(0, ge=0, lt=1)
    cache_mib: int = Field(512, ge=0)


def with_model_of_weights(tables: dict[str, Any]) -> dict[str, Any]:
    """job.toml's tables, with `[params] model` filled in where the name of the weights gives it away."""
    model, params = tables.get("model"), tables.get("params", {})
    weights = str(model.get("weights")).lower() if isinstance(model, dict) else ""
    for name in ("resnet18", "resnet50"):
        if name in weights and isinstance(params, dict):
            return {**tables, "params": {"model": name, **params}}
    return tables
