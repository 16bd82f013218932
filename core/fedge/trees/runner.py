"""The worker of a trees job, on a device and on the coordinator."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fedge import facts, scores
from fedge.data.tables.schema import Schema
from fedge.errors import FedgeError
from fedge.seeds import derive_seed
from fedge.tensors import whole_numbers
from fedge.trees.forest import Forest, Heading
from fedge.trees.method import Trees
from fedge.trees.objective import Objective
from fedge.trees.site import TreeSite
from fedge.trees.tables import Tables
from fedge.trees.warm_start import carried_over
from fedge.worker.choice import read_job
from fedge.worker_messages import Fault, Files, Report, Request, Setup, WorkFailed


class TreeRunner:
    def __init__(self, setup: Setup, progress: Callable[[int, int], None]) -> None:
        job = read_job(setup)
        assert isinstance(job.method, Trees)
        self._params = job.method
        self._table_params = self._params.table_params(job.params)
        self._agent, self._seed = setup.agent, job.seed
        self._tables = self._open_tables(setup)
        self._schema_text = b""
        self._facts: object = None
        self._sites: dict[str, TreeSite] = {}

    def run(self, request: Request, inputs: Files, outputs: Files) -> Report:
        steps: dict[str, Callable[[Request, Files, BinaryIO], Report]] = {
            "describe": self._describe,
            "initialise": self._initialise,
            "train": self._train,
            "evaluate": self._evaluate,
            "export": partial(self._export, reference_file=outputs.get("reference")),
        }
        if request.kind not in steps:
            raise WorkFailed(Fault.UNFIT, f"this version of fedge cannot {request.kind} trees; upgrade it")
        if "schema" in inputs and (text := inputs["schema"].read()) != self._schema_text:
            self._adopt_schema(text)
        return steps[request.kind](request, inputs, outputs["result"])

    def _open_tables(self, setup: Setup) -> Tables:
        return Tables(Path(setup.dataset or ""), self._table_params)

    def _adopt_schema(self, text: bytes) -> None:
        if (pooled := facts.decode(json.loads(text)["facts"])) != self._facts:
            self._schema = schema = Schema(pooled, self._table_params)
            self._heading = Heading.of(schema, Objective.choose(self._params, schema.label, pooled["rows"]))
            self._tables.use(schema)
            self._sites, self._facts = {}, pooled
        self._schema_text = text

    def _site(self, request: Request) -> TreeSite:
        if (agent := request.agent or self._agent) not in self._sites:
            read_rows, seed = partial(self._tables.rows, agent), derive_seed(self._seed, "rows", agent)
            self._sites[agent] = TreeSite(self._heading, read_rows, self._params.subsample, seed)
        return self._sites[agent]

    def _describe(self, request: Request, inputs: Files, result: BinaryIO) -> Report:
        own = self._tables.facts(request.agent or self._agent)
        result.write(json.dumps({"facts": own, "input": None}).encode())
        return Report(len(self._site(request).raw.labels) if "schema" in inputs else 0)

    def _initialise(self, request: Request, inputs: Files, result: BinaryIO) -> Report:
        heading = self._heading
        forest = Forest(heading, np.zeros(heading.objective.outputs, np.float32), np.zeros(0, heading.node))
        if "weights" in inputs:
            if self._params.base_score is not None:
                raise FedgeError("a warm start brings its own base_score; remove it from [method]")
            forest = carried_over(inputs["weights"].read(), heading)
        result.writelines(forest.pieces())
        return Report()

    def _train(self, request: Request, inputs: Files, result: BinaryIO) -> Report:
        values, report = self._site(request).train(request.options, inputs)
        result.write(whole_numbers.pack(values))
        return report

    def _evaluate(self, request: Request, inputs: Files, result: BinaryIO) -> Report:
        statistics, report = self._site(request).evaluate(request.options, inputs)
        result.write(scores.encode(statistics))
        return report

    def _export(self, request: Request, inputs: Files, result: BinaryIO, reference_file: BinaryIO | None) -> Report:
        forest, metadata = Forest.read(inputs["model"].read()), self._schema.metadata() | request.options["metadata"]
        if not forest.rounds:
            raise FedgeError("this round has no trees yet; export a later one")
        if request.options.get("format") == "xgboost":
            from fedge.trees.xgboost_export import export_xgboost

            result.write(export_xgboost(forest, metadata))
            return Report()
        from fedge.trees.onnx_export import export_onnx

        reference, difference = export_onnx(forest, metadata, result)
        if reference_file:
            reference_file.write(reference.encode())
        return Report(metrics={"largest_difference": difference})
