"""The running coordinator's parts, put together."""

import shutil
from pathlib import Path

from fedge_coordinator.live.fleet import Fleet
from fedge_coordinator.live.job_log import JobLog
from fedge_coordinator.live.runner import Facilities
from fedge_coordinator.live.scheduler import Scheduler
from fedge_coordinator.live.workshop import Workshop
from fedge_coordinator.store import database
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.trust.registrar import Registrar


class Coordinator:
    """Made on the event loop, with the state folder locked. Unfinished jobs start again at once."""

    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir
        spool, scratch = state_dir / "spool", state_dir / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)
        for folder in (spool, scratch):
            folder.mkdir(exist_ok=True)
        self.database = database.Database(state_dir / database.FILE_NAME)
        self.members = MemberStore(self.database)
        self.jobs = JobStore(self.database, state_dir)
        self.jobs.remove_orphans()
        self.registrar = Registrar(state_dir, self.members)
        self.fleet = Fleet(self.members)
        self.job_log = JobLog(self.jobs)
        self.workshop = Workshop(state_dir, scratch, lambda: self.registrar.config, self.job_log)
        self.scheduler = Scheduler(Facilities(self.jobs, self.fleet, self.workshop, self.job_log, spool))
