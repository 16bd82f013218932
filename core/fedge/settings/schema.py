"""TOML files checked against a schema, with errors that name the key."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fedge.errors import BadInput
from fedge.text import check_name, listing, parse_duration, suggest

MAX_TOML_BYTES = 2**20
# By how the parser's message starts. The line itself is never quoted, since some of these files hold secrets.
_TOML_ADVICE = {
    "Invalid value|Expected newline": 'write values like "text" in straight quotes, 0.5, true or ["a", "b"]',
    "Expected '='|Invalid statement": "write each setting as key = value",
    "Cannot (overwrite|declare)": "give each key and each [table] once",
    "Unescaped|Invalid hex": "put text that has a backslash in 'single quotes'",
}


def _seconds(value: object) -> object:
    return parse_duration(value) if isinstance(value, str) else value


def _folded(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(check_name)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0)]
AnyCase = BeforeValidator(_folded)
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)


class _UnknownKey(ValueError):
    def __init__(self, key: str, advice: str) -> None:
        super().__init__(f"unknown key {key!r}; {advice}")
        self.key = key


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
                    raise _UnknownKey(key, cls._home_of(key) or suggest(key, known))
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
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{source} is not UTF-8 text; save it as UTF-8") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} is not valid TOML: {error}{_toml_advice(text, str(error))}") from None


def _toml_advice(text: str, problem: str) -> str:
    line = re.search(r"\(at line (\d+)", problem)
    if line and "\u00a0" in text.split("\n")[int(line[1]) - 1]:
        return "; that line has a no-break space, as text copied from a page may: type it again"
    return next((f"; {advice}" for sign, advice in _TOML_ADVICE.items() if re.match(sign, problem)), "")


def validate(schema: type[S], values: Mapping[str, Any], source: str) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = (_explain(problem, schema) for problem in error.errors())
        raise BadInput(f"{source}: {listing(problems, separator='; ')}") from None


def load(schema: type[S], path: Path) -> S:
    return validate(schema, parse_toml(path.read_bytes(), str(path)), str(path))


def _explain(problem: Mapping[str, Any], schema: type[Settings]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "value_error":
        message = str(error := problem["ctx"]["error"])
        # A line added at the end of a file lands in its last table.
        if key and isinstance(error, _UnknownKey):
            home = "it belongs above the first [table]" if error.key in schema.model_fields else None
            if home := home or schema._home_of(error.key):
                message = str(_UnknownKey(error.key, home))
    else:
        message = f"{problem['msg'].removeprefix('Input ')}, not {str(problem['input'])[:60]!r}"
    return f"{key}: {message}" if key else message
