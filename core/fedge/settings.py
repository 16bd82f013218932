"""TOML files checked against a schema, with errors that name the key."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fedge.errors import BadInput
from fedge.text import check_name, listing, parse_duration, suggest

MAX_TOML_BYTES = 2**20


def _seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


def _folded(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(check_name)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0)]
AnyCase = BeforeValidator(_folded)


class Settings(BaseModel):
    """One table of a settings file."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            known = {field.alias or name: field for name, field in cls.model_fields.items()}
            for key, value in values.items():
                if key not in known:
                    raise ValueError(f"unknown key {key!r}; {cls._home_of(key) or suggest(key, known)}")
                if isinstance(value, bool) and known[key].annotation in (int, float, int | None, float | None):
                    raise ValueError(f"{key} must be a number, not {str(value).lower()}")
        return values

    @classmethod
    def _home_of(cls, key: str) -> str | None:
        for table, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"it belongs under [{table}]"
        return None


S = TypeVar("S", bound=Settings)


def parse_toml(data: bytes, source: str) -> dict[str, Any]:
    if len(data) > MAX_TOML_BYTES:
        raise BadInput(f"{source} is over the limit of 1 MiB")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadInput(f"{source} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} is not valid TOML: {error}") from None


def validate(schema: type[S], values: Mapping[str, Any], source: str) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise BadInput(f"{source}: {listing(map(_explain, error.errors()), separator='; ')}") from None


def load(schema: type[S], path: Path) -> S:
    return validate(schema, parse_toml(path.read_bytes(), str(path)), str(path))


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "value_error":
        message = str(problem["ctx"]["error"])
    else:
        message = f"{problem['msg'].removeprefix('Input ')}, not {str(problem['input'])[:60]!r}"
    return f"{key}: {message}" if key else message
