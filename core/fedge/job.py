"""A whole job: the tables of job.toml, with its method and its task found by name and checked against each other."""

import math
import pkgutil
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from fedge.method_names import choose_method
from fedge.methods.base import Method
from fedge.privacy.pairing import check_privacy
from fedge.settings.built_in import BUILT_IN, task_runners
from fedge.settings.job import JobSettings
from fedge.settings.runners import NETWORK_RUNNER, RunnerEntry
from fedge.settings.schema import parse_toml, validate
from fedge.text import listing


class Job(JobSettings):
    method: SerializeAsAny[Method] = Field({}, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _completed_by_its_task(cls, tables: Any) -> Any:
        task = tables.get("task") if isinstance(tables, dict) else None
        if isinstance(task, str) and task in BUILT_IN and hasattr(schema := _params_of(task), "complete_job"):
            return schema.complete_job(tables)
        return tables

    @field_validator("task")
    @classmethod
    def _names_a_task(cls, task: str) -> str:
        if task not in BUILT_IN and not re.fullmatch(r"\w+(\.\w+)*:\w+", task):
            built_in = f", or a built-in task ({listing(BUILT_IN, 10)})" if BUILT_IN else ""
            raise ValueError(f"{task!r} is not module:Class, such as 'task:Digits'{built_in}")
        return task

    @field_validator("method", mode="before")
    @classmethod
    def _chosen_by_name(cls, table: Any) -> Any:
        return choose_method(table) if isinstance(table, dict) else table

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        self._check_kind_of_model()
        self.method.check_job(self)
        check_privacy(self, self.method)
        if self.task in BUILT_IN:
            self._check_built_in_params()
        if self.agents.per_round and self.agents.per_round < self.method.fewest_agents:
            needed = f"with these settings {self.method.name} needs {self.method.fewest_agents} agents in a round"
            raise ValueError(f"{needed}, and [agents] per_round is {self.agents.per_round}")
        return self

    def _check_kind_of_model(self) -> None:
        kind = self.method.kind_of_model
        if kind in task_runners(self.task) or self.method.runner:
            return
        if tasks := [repr(name) for name in BUILT_IN if kind in task_runners(name)]:
            raise ValueError(f"{kind} need task = {' or '.join(tasks)}, not {self.task!r}")
        raise ValueError(f"no task trains {kind}, so the method {self.method.name} must name its own runner")

    def _check_built_in_params(self) -> None:
        params = validate(_params_of(self.task), self.params, "params")
        if hasattr(params, "check_job"):
            params.check_job(self)

    @property
    def runner(self) -> RunnerEntry:
        """The task's for the method's kind of model, unless an installed method brings its own."""
        usual = task_runners(self.task).get(self.method.kind_of_model, NETWORK_RUNNER)
        return RunnerEntry(self.method.runner or usual.location, self.method.scorer or usual.scorer)

    @property
    def private(self) -> list[str]:
        return [*self.model.private, *self.method.private]

    def quorum(self, population: int = 0) -> int:
        """How many agents a round needs. Differential privacy gives its `population`, once that is known."""
        hidden_among = self.privacy.min_cohort if self.privacy.secure_aggregation else 1
        # A round with few agents costs as much privacy as a full one, and is mostly noise.
        worth_the_cost = 1 if "min" in self.agents.model_fields_set else math.ceil(population / 2)
        return max(self.agents.min, self.method.fewest_agents, hidden_among, worth_the_cost)

    def with_files(self, files: Mapping[str, bytes]) -> Self:
        """The job once its method has read what it needs from the job's folder."""
        return self.model_copy(update={"method": self.method.with_files(files)}) if self.method.files else self


def _params_of(built_in: str) -> Any:
    return pkgutil.resolve_name(BUILT_IN[built_in].params)


def parse_job(data: bytes) -> Job:
    return validate(Job, parse_toml(data, "job.toml"), "job.toml")
