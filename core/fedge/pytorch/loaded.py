"""A job's task with its model and its data, which stay loaded between requests and are seeded alike in any worker."""

import importlib
import json
import random
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fedge import facts
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.pytorch.site import Site
from fedge.pytorch.step_hooks import watch_dataset, watch_torch
from fedge.pytorch.task import Task
from fedge.pytorch.weights import Weights
from fedge.seeds import derive_seed
from fedge.settings.built_in import BUILT_IN
from fedge.tensors.layout import Layout, TensorSpec
from fedge.worker.choice import read_job
from fedge.worker.steps import reading
from fedge.worker_messages import MAX_METRIC_NAME, MAX_METRICS, Fault, Files, Setup, WorkFailed


class LoadedTask:
    def __init__(self, setup: Setup, progress: Callable[[int, int], None]) -> None:
        self._setup, self._progress = setup, progress
        # Whose data the next request is about. The coordinator has none; a simulation changes it between requests.
        self.site = Site(setup.agent, Path(setup.dataset)) if setup.dataset else None
        self._schema_text = b""
        self._rarer_inputs: list[Any] = []
        self._last_layout: tuple[list[TensorSpec], Layout] | None = None
        watch_torch()

    def _adopt_schema(self, text: bytes) -> None:
        schema = json.loads(text)
        if (pooled := facts.decode(schema["facts"])) != self._task.schema:
            vars(self).pop("_model", None)
            self._task.schema = pooled
        self._task._reported_input, self._schema_text = schema["input"], text
        self._rarer_inputs = schema.get("rarer_inputs", [])

    def _adopt_site(self) -> None:
        if not self.site:
            return
        if self.site.loaded_under is not self._task.schema:
            self.site.loaded.pop("train", None)
            self.site.loaded.pop("test", None)
            self.site.loaded_under = self._task.schema
        local = facts.decode(self._local_facts)
        # Only private tensors may be sized by a site's own facts.
        if self._job.private and local != self._task.local:
            vars(self).pop("_model", None)
        self._task.local = local

    def _load(self, inputs: Files) -> tuple[Layout, dict[str, Tensor]]:
        weights = self._weights()
        layout = self._layout(weights)
        weights.read(layout, inputs["model"])
        kept = safetensors.torch.load(inputs["kept"].read()) if "kept" in inputs else {}
        first = safetensors.torch.load(inputs["private"].read()) if "private" in inputs else {}
        for name, tensor in weights.private.items():
            # A device whose classes changed starts its private tensors again.
            usable = (each[name] for each in (kept, first) if name in each and each[name].shape == tensor.shape)
            tensor.detach().copy_(next(usable, self._untrained[name]))
        return layout, kept

    def _weights(self) -> Weights:
        return Weights(self._model, self._job.private)

    def _layout(self, weights: Weights) -> Layout:
        specs = weights.specs()
        if not self._last_layout or self._last_layout[0] != specs or self._last_layout[1].ties != weights.ties:
            self._last_layout = specs, Layout(specs, weights.ties)
        return self._last_layout[1]

    def _data(self, split: str) -> Any:
        def read(site: Site) -> Any:
            watch_dataset(data := site.dataset(self._task, split))
            return data

        return self._from_site(split, read)

    @property
    def _local_facts(self) -> Any:
        return self._from_site("facts", lambda site: facts.encode(site.describe(self._task)))

    @property
    def _agent(self) -> str:
        return self.site.agent if self.site else ""

    def _from_site(self, name: str, read: Callable[[Site], Any]) -> Any:
        assert self.site
        if name not in self.site.loaded:
            # Seeded apart from the rounds, so that a restarted worker trains exactly as a warm one would. Both
            # splits get one seed, so that a random_split made for each of them is the same split.
            self._seed("data", self._agent)
            self.site.loaded[name] = read(self.site)
        return self.site.loaded[name]

    def _seed(self, *purpose: object) -> None:
        seed = derive_seed(self._job.seed, *purpose)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # Not torch.manual_seed, which takes a stack trace for each kind of device that is absent.
        torch.default_generator.manual_seed(seed)
        if self._task.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    @cached_property
    def _job(self) -> Job:
        return read_job(self._setup)

    @cached_property
    def _task(self) -> Task:
        task_class = _find_task(self._job.task, self._setup.job_folder)
        # Filled in before __init__ runs, so that it can read these too.
        task = task_class.__new__(task_class)
        task.params, task.settings, task.progress = self._job.params, self._job.train, self._progress
        task.device = choose_device(self._setup.device)
        task_class.__init__(task)
        return task

    @cached_property
    def _model(self) -> nn.Module:
        self._seed("model")
        model = self._task.model()
        if not isinstance(model, nn.Module):
            raise FedgeError(f"Task.model returned {type(model).__name__}, not a torch.nn.Module")
        self._untrained = snapshot(Weights(model, self._job.private).private)
        return model.to(self._task.device)


def _find_task(name: str, job_folder: str) -> type[Task]:
    # A built-in task never sees the job's Python files: it may run where the job's own code may not.
    if name not in BUILT_IN and job_folder not in sys.path:
        sys.path.insert(0, job_folder)
    module, _, attribute = (BUILT_IN[name].location if name in BUILT_IN else name).partition(":")
    found = getattr(importlib.import_module(module), attribute, None)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise FedgeError(f"job.toml: task: {module}.py has no subclass of fedge.Task named {attribute}")
    if found.__abstractmethods__:
        raise FedgeError(f"{attribute} must define {' and '.join(sorted(found.__abstractmethods__))}")
    return found


def choose_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise WorkFailed(Fault.UNFIT, f"device is {name!r}, but torch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device.index or 0)
    return device


def count_samples(data: Any) -> int:
    # A DataLoader's own length counts batches.
    data = data.dataset if isinstance(data, DataLoader) else data
    if data is not None and not hasattr(data, "__len__"):
        raise FedgeError("what Task.dataset returns needs a length, which weighs its update")
    with reading():
        return 0 if data is None else len(data)


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}


def checked_metrics(metrics: Any, method: str) -> dict[str, float]:
    try:
        numbers = {str(name): float(value) for name, value in (metrics or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise FedgeError(f"Task.{method} must return a dictionary of numbers, such as {{'loss': 0.3}}") from None
    if len(numbers) > MAX_METRICS or any(len(name) > MAX_METRIC_NAME for name in numbers):
        raise FedgeError(f"Task.{method} may return {MAX_METRICS} metrics, named in {MAX_METRIC_NAME} letters or fewer")
    return numbers
