"""The `[params]` of a table job."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, model_validator

from fedge.settings.schema import AnyCase, Settings
from fedge.text import suggest

MAX_COLUMNS = 10_000


def column_key(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


class Params(Settings):
    # A number is a position, from 1, in files that have no header.
    label: Annotated[StrictInt, Field(ge=1)] | Annotated[str, Field(min_length=1, strict=True)]
    # The names by position, for files that have no header.
    columns: list[str] = Field([], max_length=MAX_COLUMNS)
    features: list[str] = []
    ignore: list[str] = []
    categorical: list[str] = []
    # More ways to write a missing value: for all columns, or by column.
    missing: list[str] | dict[str, list[str]] = []
    decimal: Literal[".", ","] | None = None
    holdout: float = Field(0, ge=0, lt=1)
    min_category_rows: int = Field(5, ge=1)
    max_categories: int = Field(256, ge=1, le=4096)

    kind: Annotated[Literal["classification", "regression"], AnyCase] | None = None
    classes: list[str] = []
    positive: list[str] = []

    model: Annotated[Literal["linear", "mlp"], AnyCase] = "mlp"
    hidden: list[Annotated[int, Field(ge=1, le=8192)]] = Field([64, 64], min_length=1, max_length=16)
    dropout: float = Field(0, ge=0, lt=1)

    @model_validator(mode="before")
    @classmethod
    def _booleans_are_words(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        lists = {key: values[key] for key in ("classes", "positive") if isinstance(values.get(key), list)}
        return values | {key: [str(v) if isinstance(v, bool) else v for v in items] for key, items in lists.items()}

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.classes and self.positive:
            raise ValueError("give classes or positive, not both")
        if self.kind == "regression" and (self.classes or self.positive):
            raise ValueError("a regression takes no classes or positive")
        if len(self.classes) == 1:
            raise ValueError("classes needs two or more")
        if self.features and self.ignore:
            raise ValueError("give features or ignore, not both")
        if self.model == "linear" and {"hidden", "dropout"} & self.model_fields_set:
            raise ValueError("a linear model takes no hidden or dropout")
        if self.label_key in map(column_key, [*self.features, *self.ignore]):
            raise ValueError(f"the label {self.label!r} cannot be in features or ignore")
        for key, names in (("columns", self.columns), ("features", self.features)):
            if len(set(map(column_key, names))) < len(names):
                raise ValueError(f"{key} names a column twice")
        if self.columns and isinstance(self.label, int):
            raise ValueError("with columns, give the label's name, not its position")
        for name in self.named_columns if self.columns else ():
            if column_key(name) not in map(column_key, self.columns):
                raise ValueError(f"{name!r} is not in columns; {suggest(name, self.columns)}")
        return self

    @property
    def label_key(self) -> str:
        return column_key(str(self.label))

    @property
    def named_columns(self) -> list[str]:
        """Those that every table must have."""
        by_column = self.missing if isinstance(self.missing, dict) else ()
        return [str(self.label), *self.features, *self.categorical, *by_column]

    def uses(self, key: str) -> bool:
        if self.features:
            return key == self.label_key or key in map(column_key, self.features)
        return bool(key) and key not in map(column_key, self.ignore)

    def could_be_header(self, keys: Sequence[str]) -> bool:
        return self.label_key in keys and sum(map(bool, keys)) > 1

    def no_header(self) -> str:
        return (
            f"no header row names the column {self.label!r}; correct [params] label, or if the file has no header, "
            "name its columns in [params] columns"
        )

    def names_by_position(self, width: int) -> list[str]:
        return self.columns or [str(position + 1) for position in range(width)]

    def is_categorical(self, key: str) -> bool:
        if key == self.label_key and (self.classes or self.positive or self.kind == "classification"):
            return True
        return key in map(column_key, self.categorical)

    def missing_in(self, key: str) -> list[str]:
        if isinstance(self.missing, list):
            return self.missing
        return [cell for name, cells in self.missing.items() if column_key(name) == key for cell in cells]
