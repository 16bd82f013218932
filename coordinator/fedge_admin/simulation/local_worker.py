"""The coordinator's own use of job code, as for first weights and export: a worker with no agent's data."""

from collections.abc import Callable, Mapping
from pathlib import Path

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.script import Compute, Computed
from fedge.worker_messages import Report, Request, Setup, WorkFailed
from fedge_admin.job_files import JobFiles
from fedge_admin.simulation.pool import LocalSlot
from fedge_admin.simulation.scratch import Scratch
from fedge_coordinator.rounds.round_zero import INITIALISE


class LocalWorker:
    def __init__(self, files: JobFiles, setup: Setup, scratch: Scratch, on_output: Callable[[str], None]) -> None:
        self._weights, self._scratch = files.weights, scratch
        self._slot = LocalSlot(setup, files.job.agents.stall, on_output)

    async def compute(self, step: Compute, datasets: Mapping[str, Path]) -> Computed:
        weights = {"weights": Blob.from_file(self._weights)} if self._weights and step.kind == INITIALISE else {}
        options = dict(step.options)
        if step.dataset:
            if step.dataset not in datasets:
                raise FedgeError(f"the method reads the dataset {step.dataset!r}; give --dataset {step.dataset}=PATH")
            options["dataset"] = str(datasets[step.dataset].absolute())
        request = Request(step.kind, step.round, options)
        report = await self._call(request, {**step.inputs, **weights}, step.path, **step.more_outputs)
        return step.collect(report.metrics)

    async def export(
        self, number: int, blobs: Mapping[str, Blob], metadata: Mapping[str, str], file_format: str = "onnx"
    ) -> tuple[Blob, Report]:
        path = self._scratch.new_file()
        report = await self._call(Request("export", number, {"metadata": metadata, "format": file_format}), blobs, path)
        return Blob.from_file(path), report

    async def try_export(self, blobs: Mapping[str, Blob]) -> None:
        """Of first weights. A model that does not even run in PyTorch passes, since training explains that better."""
        path = self._scratch.new_file()
        await self._call(Request("export", 0, {"metadata": {}, "only_if_it_runs": True}), blobs, path)
        path.unlink()

    def close(self) -> None:
        self._slot.close()

    async def _call(self, request: Request, blobs: Mapping[str, Blob], result: Path, **more_outputs: Path) -> Report:
        try:
            inputs = {name: self._scratch.on_disk(blob) for name, blob in blobs.items()}
            return await self._slot.call(request, inputs, {"result": result, **more_outputs})
        except WorkFailed as error:
            raise error.on_the_coordinator() from None
