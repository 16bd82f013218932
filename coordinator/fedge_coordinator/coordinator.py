"""The running coordinator's parts, put together."""

import shutil
from pathlib import Path

from fedge_coordinator.live.fleet import FOLLOW_SECONDS, RETURN_SECONDS, Fleet
from fedge_coordinator.live.job_log import JobLog
from fedge_coordinator.live.local_worker import LocalWorker
from fedge_coordinator.live.runner import Facilities
from fedge_coordinator.live.scheduler import Scheduler
from fedge_coordinator.rollout.rollouts import Rollouts
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.store.registry import RegistryStore
from fedge_coordinator.store.working_folder import BACKUP, RESTORE, remove_abandoned
from fedge_coordinator.trust.registrar import Registrar


class Coordinator:
    """Made in a thread, since it reads the store, and each time that this process takes the lead."""

    def __init__(self, state_dir: Path, blobs: BlobStore, is_cluster: bool) -> None:
        self.state_dir = state_dir
        spool, scratch = state_dir / "spool", state_dir / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        for folder in (spool, scratch):
            folder.mkdir(exist_ok=True)
        self.database, self.blobs = blobs.database, blobs
        remove_abandoned(state_dir, BACKUP, RESTORE)
        blobs.remove_orphans()
        self.members = MemberStore(self.database)
        self.jobs = JobStore(blobs)
        self.registrar = Registrar(state_dir, self.members)
        were_pulsed = is_cluster and "running" in self.jobs.count_by_state()
        self.fleet = Fleet(self.members, FOLLOW_SECONDS if were_pulsed else RETURN_SECONDS)
        self.rollouts = Rollouts(RegistryStore(blobs), self.members, self.fleet)
        self.job_log = JobLog(self.jobs)
        self.local_worker = LocalWorker(state_dir, scratch, lambda: self.registrar.config, self.job_log)
        self.scheduler = Scheduler(Facilities(self.jobs, self.fleet, self.local_worker, self.job_log, spool))

    async def start(self) -> None:
        """Whatever needs the event loop."""
        await self.scheduler.start()
