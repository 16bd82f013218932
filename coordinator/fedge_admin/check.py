"""`fedge check`: a simulation of one round on one agent, then an export."""

import os
from pathlib import Path
from typing import Any

from fedge.worker.sandbox import landlock_version
from fedge_admin.job_files import JobFiles
from fedge_admin.output import note
from fedge_admin.simulation.options import Options
from fedge_admin.simulation.population import Population
from fedge_admin.simulation.run import Run, for_one_agent
from fedge_admin.simulation.stage import Stage

_AGENT = "local"
_DOING = {"describe": "reading the data", "train": "training one round", "evaluate": "evaluating"}


class Check:
    """Like a fleet, it uses the files that would travel, the sandbox, and a second worker that has no data."""

    def __init__(self, files: JobFiles, dataset: Path, folder: Path) -> None:
        self._files, self._population, self._folder = files, Population([_AGENT], None, dataset), folder

    async def run(self) -> dict[str, Any]:
        files, options = self._files, Options(speed=0, threads=len(os.sched_getaffinity(0)))
        with Stage(files, self._population, self._folder, note, sandboxed=landlock_version() > 0) as stage:
            stage.start_pool(options)
            run = Run(stage, for_one_agent(files.job).model_copy(update={"rounds": 1}), [_AGENT], options)
            await run.play(on_step=lambda kind: note(_DOING.get(kind, kind)))
            note("exporting to ONNX")
            (number, blobs), record = run.exported(), run.records[-1]
            exported, report = await stage.workshop.export(number, blobs, {})
        return {
            "name": files.job.name,
            "hash": files.bundle.digest,
            "samples": record["sites"][_AGENT]["samples"],
            "seconds": record["sites"][_AGENT]["seconds"],
            "metrics": record["metrics"],
            "model_bytes": blobs["model"].size,
            "onnx": {"bytes": exported.size, **report.metrics},
            "left_behind": files.left_behind,
        }
