"""What the runs of one simulation share: the job's files as they would travel, the agents' data and the workers."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

from fedge import bundle
from fedge.worker_messages import Setup
from fedge_admin.job_files import JobFiles
from fedge_admin.simulation.local_worker import LocalWorker
from fedge_admin.simulation.options import Options
from fedge_admin.simulation.pool import LocalSlot, Pool, WorkerSlot
from fedge_admin.simulation.population import Population
from fedge_admin.simulation.scratch import Scratch
from fedge_admin.virtual import VIRTUAL_RUNNERS


class Stage:
    """Its workers start at once. `say` gets what they print."""

    def __init__(
        self,
        files: JobFiles,
        population: Population,
        folder: Path,
        say: Callable[[str], None],
        *,
        sandboxed: bool = False,
    ) -> None:
        self.files, self.population, self._folder, self._say = files, population, folder, say
        bundle.unpack(files.bundle, folder / "job")
        self._setup = Setup(str(folder / "job"), str(folder / "local_worker"), sandboxed=sandboxed)
        self.local_worker = LocalWorker(files, self._setup, self.new_scratch(), say)
        self.pool = Pool([], say)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.local_worker.close()
        self.pool.close()

    def start_pool(self, options: Options) -> None:
        job, population = self.files.job, self.population
        setup = replace(
            self._setup,
            agent=population.agents[0],
            dataset=str(population.dataset),
            split=asdict(population.split) if population.split else None,
            runner=VIRTUAL_RUNNERS.get(job.runner.location) if population.split else None,
            device=options.device,
            threads=options.threads,
        )
        useful = (
            len(population.agents) if options.compare else min(len(population.agents), job.agents.per_round or 2**31)
        )
        slots: list[WorkerSlot]
        if options.ray:
            from fedge_admin.simulation.ray_slots import ray_slots

            slots = ray_slots(setup, job.agents.stall, options, useful, self._folder, self._say)
        else:
            workers = options.workers or min(useful, max(1, len(os.sched_getaffinity(0)) // options.threads))
            setups = [replace(setup, scratch=str(self._folder / f"worker-{n}")) for n in range(workers)]
            slots = [LocalSlot(each, job.agents.stall, self._say) for each in setups]
        self.pool = Pool(slots, self._say)

    def new_scratch(self) -> Scratch:
        return Scratch(Path(tempfile.mkdtemp(dir=self._folder)))
