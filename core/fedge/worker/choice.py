"""Which runner a worker is. Only the one that its job needs is imported, and so torch only for a network."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from fedge.errors import FedgeError
from fedge.job import Job, parse_job
from fedge.worker.messages import Fault, Files, Report, Request, Setup, WorkFailed


class Runner(Protocol):
    def run(self, request: Request, inputs: Files, outputs: Files) -> Report: ...


def choose_runner(setup: Setup, progress: Callable[[int, int], None]) -> Runner:
    name = "fedge.pytorch.virtual:VirtualRunner" if setup.split else "fedge.pytorch.runner:TaskRunner"
    # A probe has no job. One that cannot be read fails its first request, which has someone to tell.
    with suppress(Exception):
        name = read_job(setup).method.runner or name
    runner: Runner = pkgutil.resolve_name(setup.runner or name)(setup, progress)
    return runner


def read_job(setup: Setup) -> Job:
    try:
        return parse_job(Path(setup.job_folder, "job.toml").read_bytes())
    except FedgeError as error:
        raise WorkFailed(Fault.UNFIT, f"this version of fedge cannot run the job; upgrade it ({error})") from None
