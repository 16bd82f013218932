"""`fedge check`: the job's real plan for one round, with one local worker as its fleet, then an export."""

import itertools
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedge import bundle
from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.methods.exchange import Ask, Reply
from fedge.worker.messages import Report, Request, Setup, WorkFailed
from fedge.worker.process import Worker
from fedge.worker.sandbox import landlock_version
from fedge_admin.job_files import JobFiles
from fedge_admin.output import note
from fedge_coordinator.rounds.plan import Commit, Initialise, plan_job
from fedge_coordinator.rounds.record import Tally

_AGENT = "local"


class Check:
    """Like a fleet, it uses the files that would travel, the sandbox, and a second worker that has no data."""

    def __init__(self, files: JobFiles, dataset: Path, folder: Path) -> None:
        self._files, self._folder, self._numbers = files, folder, itertools.count()
        bundle.unpack(files.bundle, folder / "job")
        setup = Setup(str(folder / "job"), str(folder / "coordinator"), sandboxed=landlock_version() > 0)
        on_device = replace(setup, scratch=str(folder / "agent"), agent=_AGENT, dataset=str(dataset), device="auto")
        self._coordinator, self._agent = Worker(setup, note), Worker(on_device, note)
        self._kept: dict[str, Blob] = {}

    async def run(self) -> dict[str, Any]:
        try:
            record, blobs = await self._one_round()
            note("exporting to ONNX")
            report, exported = await self._call(self._coordinator, Request("export", 1, {"metadata": {}}), blobs)
        finally:
            self._coordinator.close()
            self._agent.close()
        return {
            "name": self._files.job.name,
            "hash": self._files.bundle.digest,
            "samples": record["sites"][_AGENT]["samples"],
            "seconds": record["sites"][_AGENT]["seconds"],
            "metrics": record["metrics"],
            "model_bytes": blobs["model"].size,
            "onnx": {"bytes": exported.size, **report.metrics},
            "left_behind": self._files.left_behind,
        }

    async def _one_round(self) -> tuple[dict[str, Any], dict[str, Blob]]:
        plan = plan_job(self._files.job.model_copy(update={"rounds": 1}), None, None, self._new_file)
        blobs: dict[str, Blob] = {}
        step = next(plan)
        while not (isinstance(step, Commit) and step.checkpoint.round):
            if isinstance(step, Ask):
                step = plan.send([await self._answer(step)])
            elif isinstance(step, Initialise):
                weights = {"weights": Blob.from_file(self._files.weights)} if self._files.weights else {}
                _, model = await self._call(
                    self._coordinator, Request("initialise"), {"schema": step.schema, **weights}
                )
                step = plan.send(model)
            else:
                blobs = dict(step.checkpoint.blobs)
                step = plan.send(blobs)
        return Tally().record(step, 0), {"schema": blobs["schema"], "model": step.checkpoint.blobs["model"]}

    async def _answer(self, ask: Ask) -> Reply:
        note({"describe": "reading the data", "train": "training one round"}.get(ask.kind, "evaluating"))
        started = time.monotonic()
        request = Request(ask.kind, ask.round, dict(ask.options))
        report, payload = await self._call(self._agent, request, {**ask.inputs, **self._kept})
        return ask.check(Reply(_AGENT, report.samples, report.metrics, time.monotonic() - started, payload))

    async def _call(self, worker: Worker, request: Request, blobs: Mapping[str, Blob]) -> tuple[Report, Blob]:
        inputs = {name: blob.as_file(self._new_file()) for name, blob in blobs.items()}
        outputs = {"result": self._new_file(), "kept": self._new_file()}
        try:
            report = await worker.call(request, inputs, outputs, self._files.job.agents.stall)
        except WorkFailed as error:
            raise FedgeError(error.in_full) from None
        if outputs["kept"].stat().st_size:
            self._kept = {"kept": Blob.from_file(outputs["kept"])}
        return report, Blob.from_file(outputs["result"])

    def _new_file(self) -> Path:
        return self._folder / f"file-{next(self._numbers)}"
