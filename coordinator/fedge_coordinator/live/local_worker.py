"""The coordinator's own use of job code, as for first weights and ONNX export. Each use gets a fresh worker."""

import errno
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from fedge import bundle
from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.worker.process import Worker
from fedge.worker_messages import Fault, Report, Request, Setup, WorkFailed
from fedge_coordinator.config import FILE_NAME, Config
from fedge_coordinator.live.job_log import JobLog
from fedge_coordinator.live.worker_places import Use, WorkerPlaces
from fedge_coordinator.rounds.round_zero import INITIALISE
from fedge_coordinator.store.jobs import StoredJob

_TRIES = 3


class LocalWorker:
    def __init__(self, state_dir: Path, scratch: Path, policy: Callable[[], Config], job_log: JobLog) -> None:
        self.scratch = scratch
        self._state_dir, self._policy, self._job_log = state_dir, policy, job_log
        # Apart for each kind of request, so that an export never waits for a model() or a distillation.
        self._places = defaultdict[str, WorkerPlaces](lambda: WorkerPlaces(quiet_seconds=20))
        self._places[INITIALISE] = WorkerPlaces(quiet_seconds=5, usual_seconds=20)
        self._places["export"] = WorkerPlaces(quiet_seconds=20, usual_seconds=60)

    def check_allowed(self, task: str, digest: str) -> None:
        if refusal := self._policy().refusal(task, digest, self._state_dir, "fedge-coordinator"):
            raise FedgeError(f"the coordinator will not run this job: {refusal}")

    def find_dataset(self, name: str) -> Path:
        path = self._policy().datasets.get(name)
        if not (path and path.exists()):
            remedy = f"its owner gives the path under [datasets] in {FILE_NAME}"
            raise FedgeError(f"the coordinator has no dataset {name!r}; {remedy}")
        return path

    async def run(
        self,
        stored: StoredJob,
        request: Request,
        blobs: Mapping[str, Blob],
        result: Path,
        dataset: str | None = None,
        more_outputs: Mapping[str, Path] = {},
    ) -> Report:
        """`blobs` are the job's "bundle" and the worker's inputs."""
        self.check_allowed(stored.job().task, stored.hash)
        use, tries_left, readable = Use(), _TRIES, [str(self.find_dataset(dataset))] if dataset else []
        if readable:
            request = replace(request, options={**request.options, "dataset": readable[0]})
        while True:
            try:
                async with self._places[request.kind].place_for(use):
                    return await self._try(use, stored, request, blobs, {"result": result, **more_outputs}, readable)
            except WorkFailed as error:
                if use.gave_way:
                    continue
                tries_left -= 1
                if error.fault == Fault.DISK_FULL:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
                if error.fault != Fault.SYSTEM or not tries_left:
                    raise error.on_the_coordinator() from None

    async def _try(
        self,
        use: Use,
        stored: StoredJob,
        request: Request,
        blobs: Mapping[str, Blob],
        outputs: Mapping[str, Path],
        readable: list[str],
    ) -> Report:
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as name:
            folder, policy = Path(name), self._policy()
            await in_thread(bundle.unpack, blobs["bundle"], folder / "job")
            inputs = {
                key: await in_thread(blob.as_file, folder / key) for key, blob in blobs.items() if key != "bundle"
            }
            setup = Setup(
                str(folder / "job"),
                str(folder / "scratch"),
                sandboxed=policy.confines,
                also_readable=[*map(str, policy.sandbox_readable), *readable],
                hidden=[str(self._state_dir)],
            )
            use.worker = worker = Worker(setup, lambda line: self._job_log.add_output(stored.id, "coordinator", line))
            try:
                return await worker.call(request, inputs, outputs, stored.job().agents.stall, gives_up=True)
            finally:
                worker.close()
