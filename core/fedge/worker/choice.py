"""Which runner a worker is. Only the one that its job needs is imported, and so torch only for a network."""

import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fedge.errors import FedgeError
from fedge.job import Job, parse_job
from fedge.worker.host import Host
from fedge.worker.runners import Runner
from fedge.worker_messages import Fault, Setup, WorkFailed


def choose_runner(setup: Setup, progress: Callable[[int, int], None]) -> Host:
    name = "fedge.pytorch.virtual:VirtualRunner" if setup.split else "fedge.pytorch.runner:TaskRunner"
    # A probe has no job. One that cannot be read fails its first request, which has someone to tell.
    with suppress(Exception):
        name = read_job(setup).method.runner or name
    runner: Runner = pkgutil.resolve_name(setup.runner or name)(setup, progress)
    return Host(runner, partial(read_job, setup), setup.agent)


def read_job(setup: Setup) -> Job:
    try:
        return parse_job(Path(setup.job_folder, "job.toml").read_bytes())
    except FedgeError as error:
        raise WorkFailed(Fault.UNFIT, f"this version of fedge cannot run the job; upgrade it ({error})") from None
