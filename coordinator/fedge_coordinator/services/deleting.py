"""The admin service's calls that delete jobs and models."""

import time
from collections import Counter

from fedge.daemon.threads import in_thread
from fedge.errors import BadInput
from fedge.link.identity import Subject
from fedge.text import timestamp
from fedge.v1 import admin_pb2 as pb
from fedge_coordinator.live.scheduler import check_have_ended
from fedge_coordinator.services.access import Context, Service, allow, document, see_through
from fedge_coordinator.services.views import ENDED, View
from fedge_coordinator.store.jobs import StoredJob


class DeletingCalls(Service):
    @allow("operator")
    async def DeleteJobs(self, request: pb.DeleteJobsRequest, context: Context, caller: Subject) -> pb.Document:
        chosen = await in_thread(self._choose, request)
        check_have_ended(chosen)
        described = await in_thread(self._describe, chosen)
        if chosen and not request.dry_run:
            # A caller who hangs up must not leave the devices untold.
            await see_through(self._delete_jobs([stored.id for stored in chosen], caller.name))
        return document({"deleted": described})

    @allow("operator")
    async def DeleteModel(self, request: pb.ModelRequest, context: Context, caller: Subject) -> pb.Document:
        versions = await see_through(self._coordinator.rollouts.delete(request.name, caller.name))
        return document({"name": request.name, "state": "deleted", "versions": [each.number for each in versions]})

    async def _delete_jobs(self, job_ids: list[str], who: str) -> None:
        try:
            await self._coordinator.scheduler.delete(job_ids, who)
        finally:
            await self._coordinator.rollouts.hear_of_deletion()

    def _choose(self, request: pb.DeleteJobsRequest) -> list[StoredJob]:
        store = self._coordinator.jobs
        if bool(request.jobs) == request.HasField("older_than_seconds"):
            raise BadInput("name the jobs to delete, or give --older-than, but not both")
        if request.jobs:
            return list(dict.fromkeys(store.find(job) for job in request.jobs if not store.was_deleted(job)))
        before, last_active = time.time() - request.older_than_seconds, store.last_active()
        return [job for job in store.all() if job.state in ENDED and last_active.get(job.id, before) < before]

    def _describe(self, chosen: list[StoredJob]) -> list[View]:
        store = self._coordinator.jobs
        sizes = store.stored_bytes()
        runs_left = Counter(stored.name for stored in set(store.all()) - set(chosen))
        return [
            {
                "id": stored.id,
                "name": stored.name,
                "state": stored.state,
                "submitted": timestamp(stored.submitted),
                "bytes": sizes.get(stored.id, 0),
                "other_runs": runs_left[stored.name],
            }
            for stored in chosen
        ]
