"""Runs one job's task: each kind of request is a method. The model and the data stay loaded between requests."""

import importlib
import json
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fedge import compression, facts, scores
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.networks.weights import Weights
from fedge.seeds import derive_seed
from fedge.task import Task
from fedge.tasks import BUILT_IN
from fedge.tensors.layout import Layout, TensorSpec
from fedge.training.examples import describe_input
from fedge.training.local import LocalRound
from fedge.worker.choice import read_job
from fedge.worker.messages import MAX_METRIC_NAME, MAX_METRICS, Fault, Report, Request, Setup, WorkFailed
from fedge.worker.site import Site

Files = Mapping[str, BinaryIO]


class TaskRunner:
    def __init__(self, setup: Setup, progress: Callable[[int, int], None]) -> None:
        self._setup, self._progress = setup, progress
        # Whose data the next request is about. The coordinator has none; a simulation changes it between requests.
        self.site = Site(setup.agent, Path(setup.dataset)) if setup.dataset else None
        self._schema_text = b""
        self._last_layout: tuple[list[TensorSpec], Layout] | None = None

    def run(self, request: Request, inputs: Files, outputs: Files) -> Report:
        if request.kind == "probe":
            outputs["result"].write(_probe(_choose_device(self._setup.device)).encode())
            return Report()
        if request.kind == "patch":
            compression.write_patched(inputs["model"].read(), inputs["patch"].read(), outputs["result"])
            return Report()
        steps = {
            "describe": self._describe,
            "initialise": self._initialise,
            "train": self._train,
            "evaluate": self._evaluate,
            "distill": self._distill,
            "export": self._export,
        }
        if request.kind not in steps:
            raise WorkFailed(Fault.UNFIT, f"this version of fedge cannot {request.kind}; upgrade it")
        self._task.round = request.round
        if "schema" in inputs and (text := inputs["schema"].read()) != self._schema_text:
            self._adopt_schema(text)
        self._adopt_site()
        return steps[request.kind](request, inputs, outputs)

    def _adopt_schema(self, text: bytes) -> None:
        schema = json.loads(text)
        if (pooled := facts.decode(schema["facts"])) != self._task.schema:
            vars(self).pop("_model", None)
            self._task.schema = pooled
        self._task._reported_input, self._schema_text = schema["input"], text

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

    def _describe(self, request: Request, inputs: Files, outputs: Files) -> Report:
        # A task with facts to pool may need them to read its data, so its input is reported after they are in.
        example = None if self._local_facts is not None and "schema" not in inputs else self._example()
        outputs["result"].write(json.dumps({"facts": self._local_facts, "input": example}).encode())
        return Report()

    def _example(self) -> Any:
        data = self._data("train")
        if type(self._task).example_input is not Task.example_input:
            return {}
        return describe_input(data.dataset if isinstance(data, DataLoader) else data) if _length(data) else None

    def _initialise(self, request: Request, inputs: Files, outputs: Files) -> Report:
        weights = self._weights()
        if not weights.shared:
            raise FedgeError("the model has no tensors to share")
        if "weights" in inputs:
            private = weights.warm_start(inputs["weights"], self._job.model.fresh, self._task.new_tensors)
            if self._job.private:
                # The file's private tensors, for devices to start from, go before the model, with their length.
                packed = safetensors.torch.save(private) if private else b""
                outputs["result"].write(len(packed).to_bytes(8, "little") + packed)
        weights.write(self._layout(weights), outputs["result"])
        return Report()

    def _train(self, request: Request, inputs: Files, outputs: Files) -> Report:
        data = self._data("train")
        if not (samples := _length(data)):
            raise FedgeError("it has zero training samples")
        layout, kept = self._load(inputs)
        self._model.train()
        self._seed("train", request.round, self._agent)
        local = LocalRound(self._job, self._model, layout, inputs, kept, request.options.get("lr_scale", 1))
        with local.steering(self._task):
            metrics = _checked(self._task.train(self._model, data), "train")
        metrics |= self._job.method.after_training(local)
        # Gradients would take as much memory again between rounds, and leak into the next one.
        self._model.zero_grad()
        weights = self._weights()
        layout.check_matches(self._layout(weights))
        to_keep = weights.private | local.to_keep()
        if codec := request.options.get("codec"):
            seed = derive_seed(self._job.seed, "codec", request.round, self._agent)
            to_keep |= weights.write_compressed(layout, inputs["model"], kept, codec, seed, outputs["result"])
        else:
            weights.write(layout, outputs["result"])
        if to_keep:
            outputs["kept"].write(safetensors.torch.save(_snapshot(to_keep)))
        return Report(samples, metrics)

    def _evaluate(self, request: Request, inputs: Files, outputs: Files) -> Report:
        data = self._data("test")
        # Private tensors that were never trained would only blur the fleet's scores.
        if not (samples := _length(data)) or (self._job.private and "kept" not in inputs):
            return Report()
        self._load(inputs)
        self._model.eval()
        self._seed("evaluate", request.round, self._agent)
        self._task._statistics = None
        metrics = _checked(self._task.evaluate(self._model, data), "evaluate")
        outputs["result"].write(scores.encode(self._task._statistics))
        return Report(samples, metrics)

    def _distill(self, request: Request, inputs: Files, outputs: Files) -> Report:
        weights, options = self._weights(), request.options
        layout = self._layout(weights)

        def teachers() -> Iterator[nn.Module]:
            """One model in memory takes each site's weights in turn, and then the student's."""
            for _ in range(options["teachers"]):
                weights.read(layout, inputs["teachers"])
                yield self._model
            weights.read(layout, inputs["model"])

        self._seed("distill", request.round)
        lessons = Path(options["dataset"]), options["epochs"], options["lr"]
        metrics = _checked(self._task.distill(self._model, teachers(), *lessons), "distill")
        weights.write(layout, outputs["result"])
        return Report(metrics=metrics)

    def _export(self, request: Request, inputs: Files, outputs: Files) -> Report:
        from fedge.networks.onnx_export import DoesNotRun, export_onnx

        self._load(inputs)
        # A device that has trained holds its private tensors, and so can export a model of its own.
        unknown = {} if "kept" in inputs else self._weights().private
        metadata = self._task.export_metadata() | request.options["metadata"]
        try:
            model, example = self._task.export_model(self._model.cpu()), self._task.example_input()
            free_lengths = self._job.task not in BUILT_IN
            reference, error = export_onnx(model, example, unknown, metadata, outputs["result"], free_lengths)
        except DoesNotRun:
            if request.options.get("only_if_it_runs"):
                return Report()
            raise
        finally:
            self._model.to(self._task.device)
        if "reference" in outputs:
            outputs["reference"].write(reference.encode())
        return Report(metrics={"largest_difference": error})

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
        return self._from_site(split, lambda site: site.dataset(self._task, split))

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
        task.device = _choose_device(self._setup.device)
        task_class.__init__(task)
        return task

    @cached_property
    def _model(self) -> nn.Module:
        self._seed("model")
        model = self._task.model()
        if not isinstance(model, nn.Module):
            raise FedgeError(f"Task.model returned {type(model).__name__}, not a torch.nn.Module")
        self._untrained = _snapshot(Weights(model, self._job.private).private)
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


def _choose_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise WorkFailed(Fault.UNFIT, f"device is {name!r}, but torch sees {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device.index or 0)
    return device


def _probe(device: torch.device) -> str:
    nn.Conv2d(1, 1, 1, device=device)(torch.ones(1, 1, 2, 2, device=device)).sum().backward()
    return f"torch {torch.__version__} trains on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}"


def _length(data: Any) -> int:
    # A DataLoader's own length counts batches.
    data = data.dataset if isinstance(data, DataLoader) else data
    if data is not None and not hasattr(data, "__len__"):
        raise FedgeError("what Task.dataset returns needs a length, which weighs its update")
    return 0 if data is None else len(data)


def _snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}


def _checked(metrics: Any, method: str) -> dict[str, float]:
    try:
        numbers = {str(name): float(value) for name, value in (metrics or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise FedgeError(f"Task.{method} must return a dictionary of numbers, such as {{'loss': 0.3}}") from None
    if len(numbers) > MAX_METRICS or any(len(name) > MAX_METRIC_NAME for name in numbers):
        raise FedgeError(f"Task.{method} may return {MAX_METRICS} metrics, named in {MAX_METRIC_NAME} letters or fewer")
    return numbers
