"""Why a device declines an assignment. Each check raises WorkFailed, with a fault that is not the job's."""

from pathlib import Path
from typing import NoReturn

from fedge.settings.built_in import task_version
from fedge.v1 import PROTOCOL
from fedge.v1 import fleet_pb2 as pb
from fedge.worker_messages import Fault, WorkFailed
from fedge_agent.config import Config
from fedge_agent.job_folder import Code
from fedge_agent.limits import Limits


def check_may_start(assignment: pb.Assignment, limits: Limits) -> None:
    """Before anything is fetched."""
    if not 0 < assignment.protocol <= PROTOCOL:
        _decline(f"it speaks protocol {PROTOCOL}, and the coordinator {assignment.protocol}; upgrade the older")
    if limits.forbids:
        _decline(limits.forbids)


def check_may_run(assignment: pb.Assignment, code: Code, config: Config, state_dir: Path) -> None:
    """Before any of the job's code runs."""
    if assignment.task_version != task_version(code.task):
        versions = f"version {task_version(code.task)}, and the coordinator version {assignment.task_version}"
        _decline(f"of the built-in task {code.task!r} it has {versions}; upgrade the older")
    if refusal := config.refusal(code.task, code.digest, state_dir, "fedge-agent"):
        _decline(refusal)
    check_privacy(code, config)
    if code.dataset not in config.datasets or not config.datasets[code.dataset].exists():
        _decline(f"the path of its dataset {code.dataset!r} does not exist; run `fedge-agent doctor` there")


def check_privacy(code: Code, config: Config) -> None:
    """Also before a result leaves, since the owner may have asked for more meanwhile."""
    if refusal := config.privacy.refusal(code.privacy):
        _decline(refusal)


def _decline(reason: str) -> NoReturn:
    raise WorkFailed(Fault.UNFIT, reason)
