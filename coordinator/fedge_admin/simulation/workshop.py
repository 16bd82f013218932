"""The coordinator's own use of job code, for first weights and export: a worker that has no data."""

from collections.abc import Callable, Mapping
from pathlib import Path

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.worker.messages import Report, Request, Setup, WorkFailed
from fedge_admin.job_files import JobFiles
from fedge_admin.simulation.pool import LocalSeat
from fedge_admin.simulation.scratch import Scratch


class Workshop:
    def __init__(self, files: JobFiles, setup: Setup, scratch: Scratch, on_output: Callable[[str], None]) -> None:
        self._weights, self._scratch = files.weights, scratch
        self._seat = LocalSeat(setup, files.job.agents.stall, on_output)

    async def initialise(self, schema: Blob, path: Path) -> Blob:
        weights = {"weights": Blob.from_file(self._weights)} if self._weights else {}
        await self._call(Request("initialise"), {"schema": schema, **weights}, path)
        return Blob.from_file(path)

    async def export(self, number: int, blobs: Mapping[str, Blob], metadata: Mapping[str, str]) -> tuple[Blob, Report]:
        path = self._scratch.new_file()
        report = await self._call(Request("export", number, {"metadata": metadata}), blobs, path)
        return Blob.from_file(path), report

    def close(self) -> None:
        self._seat.close()

    async def _call(self, request: Request, blobs: Mapping[str, Blob], result: Path) -> Report:
        try:
            inputs = {name: self._scratch.on_disk(blob) for name, blob in blobs.items()}
            return await self._seat.call(request, inputs, {"result": result})
        except WorkFailed as error:
            raise FedgeError(f"on the coordinator: {error.in_full}") from None
