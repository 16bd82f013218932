"""What people call, through the `fedge` command."""

import tempfile
from pathlib import Path
from typing import Any

from fedge import bundle, text
from fedge.blob import CHUNK_BYTES, Blob
from fedge.daemon.threads import in_thread
from fedge.errors import BadInput
from fedge.job import parse_job
from fedge.link.identity import Subject
from fedge.v1 import admin_pb2 as pb
from fedge.v1.fleet_pb2 import Chunk
from fedge_coordinator.live.export import export_model, warm_start
from fedge_coordinator.services import views
from fedge_coordinator.services.access import Context, allow, document, read, see_through
from fedge_coordinator.services.deleting import DeletingCalls
from fedge_coordinator.services.members import MemberCalls
from fedge_coordinator.services.registry import RegistryCalls
from fedge_coordinator.store.jobs import StoredJob

_WATCH_SECONDS = 0.25
_MAX_SUBMITTED_BYTES = {"bundle": bundle.MAX_ARCHIVE_BYTES, "weights": 64 * 2**30}

_AboutJob = pb.JobRequest | pb.ResumeRequest


class AdminService(DeletingCalls, MemberCalls, RegistryCalls):
    @allow("operator")
    async def SubmitJob(self, _: object, context: Context, caller: Subject) -> pb.Document:
        with tempfile.TemporaryDirectory(dir=self._coordinator.local_worker.scratch) as folder:
            files = await _receive_files(context, Path(folder))
            contents = await in_thread(bundle.read, files.get("bundle", Blob.of(b"")))
            job = await in_thread(parse_job(contents["job.toml"]).with_files, contents)
            if job.model.weights and job.model.weights.startswith("job:"):
                files |= await in_thread(warm_start, self._coordinator.jobs, job, Path(folder))
            if bool(job.model.weights) != ("weights" in files):
                raise BadInput("[model] weights and the files that were sent do not agree")
            # A caller who hangs up must not leave a stored job with no runner.
            stored = await see_through(self._coordinator.scheduler.submit(job, files, caller.name))
        return _job_document(await self._view(stored))

    @allow("viewer")
    async def ListJobs(self, _: pb.Nothing, context: Context, caller: Subject) -> pb.Document:
        coordinator = self._coordinator
        jobs = [(stored, self._live(stored)) for stored in await in_thread(coordinator.jobs.all)]
        return document(await in_thread(lambda: [views.job_summary(coordinator, *job) for job in jobs]))

    @allow("viewer")
    async def ShowJob(self, request: pb.JobRequest, context: Context, caller: Subject) -> pb.Document:
        stored = await in_thread(self._coordinator.jobs.find, request.job)
        return _job_document(await self._view(stored, latest=_latest(request)))

    @allow("viewer")
    async def WatchJob(self, request: pb.JobRequest, context: Context, caller: Subject) -> None:
        job_id, sent = request.job, dict[str, Any]()
        while sent.get("state") not in views.ENDED:
            if sent:
                await self._coordinator.scheduler.wait(job_id, _WATCH_SECONDS)
                self._coordinator.registrar.check(caller)
            view = await self._view(await in_thread(self._coordinator.jobs.find, job_id), sent.get("round", 0))
            if view != sent:
                await context.write(_job_document(view))
            job_id, sent = view["id"], {**view, "rounds": []}

    @allow("viewer")
    async def ReadLogs(self, request: pb.LogsRequest, context: Context, caller: Subject) -> pb.Document:
        await self._coordinator.job_log.save()
        return document(await in_thread(views.logs, self._coordinator, request.job, min(request.after, 2**62)))

    @allow("operator")
    async def PauseJob(self, request: pb.JobRequest, context: Context, caller: Subject) -> pb.Document:
        return await self._order("pause", request, caller)

    @allow("operator")
    async def ResumeJob(self, request: pb.ResumeRequest, context: Context, caller: Subject) -> pb.Document:
        from_round = min(request.from_round, 2**31 - 1) if request.HasField("from_round") else None
        return await self._order("resume", request, caller, request.rounds, from_round)

    @allow("operator")
    async def AbortJob(self, request: pb.JobRequest, context: Context, caller: Subject) -> pb.Document:
        return await self._order("abort", request, caller)

    @allow("operator")
    async def ExportModel(self, request: pb.ExportRequest, context: Context, caller: Subject) -> None:
        coordinator = self._coordinator
        with tempfile.TemporaryDirectory(dir=coordinator.local_worker.scratch) as folder:
            about, pieces = await export_model(
                coordinator.jobs, coordinator.local_worker, request.job, request.format, request.round, Path(folder)
            )
            detail = f"round {about['round']}, {request.format}"
            await in_thread(coordinator.members.note, caller.name, "model export", about["job"], detail)
            await context.write(pb.ExportPiece(about=document(about)))
            for piece in pieces:
                for start in range(0, len(piece), CHUNK_BYTES):
                    await context.write(pb.ExportPiece(chunk=Chunk(data=piece[start : start + CHUNK_BYTES])))

    async def _order(
        self, verb: str, request: _AboutJob, caller: Subject, rounds: int = 0, from_round: int | None = None
    ) -> pb.Document:
        scheduler = self._coordinator.scheduler
        stored = await see_through(scheduler.order(verb, request.job, caller.name, rounds, from_round))
        return _job_document(await self._view(stored, latest=_latest(request)))

    def _live(self, stored: StoredJob) -> views.Live | None:
        runner = self._coordinator.scheduler.runners.get(stored.id)
        return views.Live(*runner.status(), runner.resting()) if runner else None

    async def _view(self, stored: StoredJob, after: int = 0, latest: int | None = None) -> views.View:
        return await in_thread(views.job, self._coordinator, stored, self._live(stored), after, latest)


def _job_document(view: views.View) -> pb.Document:
    return pb.Document(json=views.job_json(view))


def _latest(request: _AboutJob) -> int | None:
    return request.latest if request.HasField("latest") else None


async def _receive_files(context: Context, folder: Path) -> dict[str, Blob]:
    while (piece := await read(context)) and (name := piece.WhichOneof("kind")):
        with (folder / name).open("ab") as file:
            file.write(getattr(piece, name))
            if file.tell() > _MAX_SUBMITTED_BYTES[name]:
                raise BadInput(f"the job's {name} is over the limit of {text.size(_MAX_SUBMITTED_BYTES[name])}")
    return {path.name: await in_thread(Blob.from_file, path) for path in folder.iterdir()}
