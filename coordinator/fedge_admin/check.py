"""`fedge check`: an export, a simulation of one round on one agent, and an export again."""

import os
from pathlib import Path
from typing import Any

import safetensors.numpy

from fedge.blob import Blob
from fedge.job import Job
from fedge.onnx_files.external import MODEL_NAME, unpack
from fedge.onnx_files.session import metadata_of, open_session
from fedge.serving.onnx_model import Port
from fedge.worker.sandbox import landlock_version
from fedge.worker_messages import Fault, WorkFailed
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
            job = _with_faint_noise(for_one_agent(files.job))
            start, run = (Run(stage, job.model_copy(update={"rounds": n}), [_AGENT], options) for n in (0, 1))
            await start.play(on_step=_say_step)
            run.checkpoints["first"] = first = start.checkpoints["first"]
            # Only a network has anything to export before it has trained.
            if job.method.trains_a_network:
                note("trying an export to ONNX")
                await stage.local_worker.try_export(start.exported()[1] | self._untrained_private())
            await run.play(first, on_step=_say_step)
            note("exporting to ONNX")
            (number, blobs), record = run.exported(), run.records[-1]
            exported = await self._export(stage, number, blobs)
        # Differential privacy withholds both figures.
        site = {"samples": None, "seconds": record["seconds"]} | record["sites"].get(_AGENT, {})
        return {
            "name": files.job.name,
            "hash": files.bundle.digest,
            "samples": site["samples"],
            "seconds": site["seconds"],
            "metrics": record["metrics"],
            "model_bytes": blobs["model"].size,
            "onnx": exported,
            "left_behind": files.left_behind,
        }

    async def _export(self, stage: Stage, number: int, blobs: dict[str, Blob]) -> dict[str, Any]:
        """As the coordinator would or, if the output depends on private tensors, as each device would."""
        try:
            (file, report), is_personal = await stage.local_worker.export(number, blobs, {}), False
        except WorkFailed as error:
            if not (is_personal := error.fault == Fault.NEEDS_PRIVATE):
                raise
            file, report = await stage.local_worker.export(number, blobs | self._untrained_private(), {})
        session = open_session(unpack(file.as_file(path := self._folder / MODEL_NAME), path)[0], cuda=False)
        return {
            "bytes": file.size,
            **report.metrics,
            "inputs": [str(Port.of(value)) for value in session.get_inputs()],
            "outputs": [str(Port.of(value)) for value in session.get_outputs()],
            "fixed_length": metadata_of(session).get("fixed_length"),
            "personal": is_personal,
        }

    def _untrained_private(self) -> dict[str, Blob]:
        return {"kept": Blob.of(safetensors.numpy.save({}))} if self._files.job.private else {}


def _with_faint_noise(job: Job) -> Job:
    """Differential privacy's clipping and refusals stay. Its real noise would drown one agent."""
    if not job.privacy.is_differential:
        return job
    note("adding next to no noise; `fedge simulate` shows what the job's own costs")
    return job.model_copy(update={"privacy": job.privacy.model_copy(update={"epsilon": None, "noise": 0.01})})


def describe_export(onnx: dict[str, Any]) -> str:
    lines = [f"it takes {'; '.join(onnx['inputs'])}", f"it gives {'; '.join(onnx['outputs'])}"]
    if onnx["fixed_length"]:
        lines.append(f"its length is fixed, since with a free one {onnx['fixed_length']}")
    if onnx["personal"]:
        lines.append("it needs private tensors, so each device exports its own, and `fedge model export` cannot")
    return "".join(f"    {line}\n" for line in lines)


def _say_step(kind: str) -> None:
    note(_DOING.get(kind, kind))
