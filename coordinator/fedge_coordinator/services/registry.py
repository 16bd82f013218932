"""The admin service's calls about promoted models."""

import json
import tempfile
from pathlib import Path
from typing import Any

from fedge.daemon.threads import in_thread
from fedge.errors import BadInput
from fedge.link.identity import Subject
from fedge.v1 import admin_pb2 as pb
from fedge_coordinator.rollout import views
from fedge_coordinator.services import views as job_views
from fedge_coordinator.services.access import Context, Service, allow, document
from fedge_coordinator.services.promotion import promote


class RegistryCalls(Service):
    @allow("viewer")
    async def ListModels(self, _: pb.Nothing, context: Context, caller: Subject) -> pb.Document:
        rollouts, jobs = self._coordinator.rollouts, await in_thread(job_views.models, self._coordinator)
        census = await rollouts.roster.census()
        models = [await in_thread(views.model, versions, census, False) for versions in list(rollouts.models.values())]
        by_job: dict[str, views.View] = {job["job"]: job | {"versions": []} for job in jobs}
        for version in (version for model in models for version in model["versions"]):
            by_job.setdefault(version["job"], _deleted_job(version))["versions"].append(version)
        return document(list(by_job.values()))

    @allow("viewer")
    async def ShowModel(self, request: pb.ModelRequest, context: Context, caller: Subject) -> pb.Document:
        return await self._model(request.name, with_devices=not request.brief)

    @allow("operator")
    async def PromoteModel(self, request: pb.PromoteRequest, context: Context, caller: Subject) -> pb.Document:
        try:
            terms = {**json.loads(request.terms or "{}")}
        except (ValueError, TypeError, RecursionError):
            raise BadInput("the terms of a promotion must be a JSON object") from None
        with tempfile.TemporaryDirectory(dir=self._coordinator.local_worker.scratch) as folder:
            what = request.job, request.round, request.name
            version = await promote(self._coordinator, *what, terms, caller.name, Path(folder))
        return await self._model(version.name, version=version.number)

    @allow("operator")
    async def RollBackModel(self, request: pb.RollBackRequest, context: Context, caller: Subject) -> pb.Document:
        withdrawn = await self._coordinator.rollouts.roll_back(request.name, request.to, caller.name)
        return await self._model(request.name, rolled_back=[version.number for version in withdrawn])

    async def _model(self, name: str, with_devices: bool = False, **more: Any) -> pb.Document:
        rollouts = self._coordinator.rollouts
        versions = rollouts.versions_of(name)
        view = await in_thread(views.model, versions, await rollouts.roster.census(), with_devices)
        for version, shown in zip(versions, view["versions"], strict=True):
            if rollouts.is_known_damaged(version):
                shown["reason"] = "its files are damaged on the coordinator; see `fedge-coordinator verify`"
        return document(view | more)


def _deleted_job(version: views.View) -> views.View:
    """A version outlives its job, and is still listed under it."""
    known = {key: version[key] for key in ("name", "job", "round", "metrics")}
    return known | {"best": None, "kept_rounds": [], "versions": []}
