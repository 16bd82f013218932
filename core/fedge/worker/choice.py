"""Which runner a worker is. Only the one that its job needs is imported, and so torch only for a network."""

import pkgutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from fedge.errors import FedgeError
from fedge.job import Job, parse_job
from fedge.worker.host import Host
from fedge.worker.runners import Runner
from fedge.worker_messages import Fault, Files, Report, Request, Setup, WorkFailed


class _Unstarted:
    """A runner that failed to start. It tries again for each request, which has someone to tell."""

    def __init__(self, start: Callable[[], Runner]) -> None:
        self._start = cache(start)

    def run(self, request: Request, inputs: Files, outputs: Files) -> Report:
        return self._start().run(request, inputs, outputs)


def choose_runner(setup: Setup, progress: Callable[[int, int], None]) -> Host:
    def start() -> Runner:
        runner: Runner = pkgutil.resolve_name(setup.runner or read_job(setup).runner.location)(setup, progress)
        return runner

    try:
        runner = start()
    except Exception:
        runner = _Unstarted(start)
    return Host(runner, partial(read_job, setup), setup.agent)


def read_job(setup: Setup) -> Job:
    try:
        return parse_job(Path(setup.job_folder, "job.toml").read_bytes())
    except FedgeError as error:
        raise WorkFailed(Fault.UNFIT, f"this version of fedge cannot run the job; upgrade it ({error})") from None
