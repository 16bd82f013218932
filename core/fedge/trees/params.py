"""The keys under `[method]`, with XGBoost's names, meanings and defaults."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedge.data.tables.params import Params
from fedge.settings.schema import AnyCase, Settings, validate

BINARY, MULTI, REGRESSION = "binary:logistic", "multi:softprob", "reg:squarederror"
_ALIASES = {"learning_rate": "eta", "reg_lambda": "lambda", "reg_alpha": "alpha", "min_split_loss": "gamma"}
_ELSEWHERE = {
    "n_estimators": "set rounds",
    "num_boost_round": "set rounds",
    "seed": "set seed at the top of job.toml",
    "random_state": "set seed at the top of job.toml",
    "eval_metric": "set [evaluate] metric",
    "early_stopping_rounds": "set [evaluate] patience",
}


class Parameters(Settings):
    # Default: by the label.
    objective: Annotated[Literal["binary:logistic", "multi:softprob", "reg:squarederror"], AnyCase] | None = None
    num_class: int | None = Field(None, ge=2)
    max_depth: int = Field(6, ge=1, le=16)
    eta: float = Field(0.3, gt=0, le=1)
    lambda_: float = Field(1, ge=0, le=1e12, alias="lambda")
    alpha: float = Field(0, ge=0)
    gamma: float = Field(0, ge=0)
    min_child_weight: float = Field(1, ge=0)
    max_bin: int = Field(256, ge=2, le=4096)
    subsample: float = Field(1, gt=0, le=1)
    colsample_bytree: float = Field(1, gt=0, le=1)
    scale_pos_weight: float = Field(1, ge=1e-6, le=1e6)
    base_score: float | None = Field(None, ge=-1e38, le=1e38)
    max_cat_to_onehot: int = Field(4, ge=1)
    max_cat_threshold: int = Field(64, ge=2)

    @model_validator(mode="before")
    @classmethod
    def _by_their_main_names(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for key in values:
            if key in _ELSEWHERE:
                raise ValueError(f"trees do not take {key} here; {_ELSEWHERE[key]}")
            if _ALIASES.get(key) in values:
                raise ValueError(f"{key} is another name for {_ALIASES[key]}; give one of them")
        return {_ALIASES.get(key, key): value for key, value in values.items()}

    @model_validator(mode="after")
    def _suit_their_objective(self) -> Self:
        if self.objective:
            self.check_objective(self.objective)
        return self

    def check_objective(self, objective: str) -> None:
        if self.scale_pos_weight != 1 and objective != BINARY:
            raise ValueError(f"scale_pos_weight is for {BINARY}, and the objective is {objective}")
        if self.num_class and objective != MULTI:
            raise ValueError(f"num_class is for {MULTI}, and the objective is {objective}")
        if objective == BINARY and self.base_score is not None and not 0 < self.base_score < 1:
            raise ValueError(f"with {BINARY}, base_score is a probability above 0 and below 1")

    def table_params(self, params: Mapping[str, Any]) -> Params:
        """The job's `[params]`, with the kind of label that the objective takes."""
        table = validate(Params, params, "params")
        if not self.objective:
            return table
        kind = "regression" if self.objective == REGRESSION else "classification"
        if ("classification" if table.classes or table.positive else table.kind or kind) != kind:
            raise ValueError(f"the objective {self.objective} is a {kind}; [params] kind, classes or positive disagree")
        return table.model_copy(update={"kind": kind})
