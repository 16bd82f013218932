"""Runs one job's task: each kind of request is a method."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

from fedge import scores
from fedge.errors import FedgeError
from fedge.pytorch.loaded import LoadedTask, checked_metrics, choose_device, count_samples, snapshot
from fedge.pytorch.task import Task
from fedge.pytorch.training.examples import describe_input, random_example
from fedge.pytorch.training.local import LocalRound
from fedge.pytorch.trial_inputs import TrialInputs
from fedge.settings.built_in import BUILT_IN
from fedge.worker.faults import data_fault
from fedge.worker.steps import stoppable
from fedge.worker_messages import Fault, Files, Report, Request, WorkFailed


class TaskRunner(LoadedTask):
    def run(self, request: Request, inputs: Files, outputs: Files) -> Report:
        if request.kind == "probe":
            outputs["result"].write(_probe(choose_device(self._setup.device)).encode())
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

    def _describe(self, request: Request, inputs: Files, outputs: Files) -> Report:
        # A task with facts to pool may need them to read its data, so its input is reported after they are in.
        example = None if self._local_facts is not None and "schema" not in inputs else self._example()
        outputs["result"].write(json.dumps({"facts": self._local_facts, "input": example}).encode())
        return Report()

    def _example(self) -> Any:
        data = self._data("train")
        if not (samples := count_samples(data)) and self.site:
            # There may be some by the time that it is asked to train.
            del self.site.loaded["train"]
        if type(self._task).example_input is not Task.example_input:
            return {}
        return describe_input(data.dataset if isinstance(data, DataLoader) else data) if samples else None

    def _initialise(self, request: Request, inputs: Files, outputs: Files) -> Report:
        weights = self._weights()
        if not weights.shared:
            raise FedgeError("the model has no tensors to share")
        if "weights" in inputs:
            private = weights.warm_start(inputs["weights"], self._job.model.fresh, self._task.new_tensors)
            if private:
                outputs["private"].write(safetensors.torch.save(private))
        weights.write(self._layout(weights), outputs["result"])
        return Report()

    def _train(self, request: Request, inputs: Files, outputs: Files) -> Report:
        data = self._data("train")
        if not (samples := count_samples(data)):
            raise data_fault("it has zero training samples")
        layout, kept = self._load(inputs)
        self._model.train()
        self._seed("train", request.round, self._agent)
        local = LocalRound(self._job, self._model, layout, inputs, kept, request.options, samples)
        try:
            with stoppable(), local.steering(self._task):
                metrics = checked_metrics(self._task.train(self._model, data), "train")
            metrics |= self._job.method.after_training(local)
        finally:
            # Gradients would take as much memory again between rounds, and leak into the next one.
            self._model.zero_grad()
        weights = self._weights()
        layout.check_matches(self._layout(weights))
        weights.write(layout, outputs["result"])
        if to_keep := weights.private | local.to_keep():
            outputs["kept"].write(safetensors.torch.save(snapshot(to_keep)))
        return Report(samples, metrics)

    def _evaluate(self, request: Request, inputs: Files, outputs: Files) -> Report:
        data = self._data("test")
        # Private tensors that were never trained would only blur the fleet's scores.
        if not (samples := count_samples(data)) or (self._job.private and "kept" not in inputs):
            return Report()
        self._load(inputs)
        self._model.eval()
        self._seed("evaluate", request.round, self._agent)
        self._task._statistics = None
        with stoppable():
            metrics = checked_metrics(self._task.evaluate(self._model, data), "evaluate")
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
        metrics = checked_metrics(self._task.distill(self._model, teachers(), *lessons), "distill")
        weights.write(layout, outputs["result"])
        return Report(metrics=metrics)

    def _export(self, request: Request, inputs: Files, outputs: Files) -> Report:
        from fedge.pytorch.onnx_export import DoesNotRun, export_onnx

        self._load(inputs)
        # A device that has trained holds its private tensors, and so can export a model of its own.
        unknown = {} if "kept" in inputs else self._weights().private
        metadata = self._task.export_metadata() | request.options["metadata"]
        try:
            model = self._task.export_model(self._model.cpu())
            example = self._example_for(model)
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

    def _example_for(self, model: nn.Module) -> Any:
        """Where devices reported different inputs, the commonest that the model takes."""
        usual = self._task.example_input()
        if not self._rarer_inputs or type(self._task).example_input is not Task.example_input:
            return usual
        for example in (usual, *map(random_example, self._rarer_inputs)):
            if (trial := TrialInputs(model.eval(), example)).runs(trial.batch(2)):
                return example
        return usual


def _probe(device: torch.device) -> str:
    nn.Conv2d(1, 1, 1, device=device)(torch.ones(1, 1, 2, 2, device=device)).sum().backward()
    return f"torch {torch.__version__} trains on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}"
