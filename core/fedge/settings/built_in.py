"""The tasks that come with fedge. Daemons read this table, so it imports none of them."""

from collections.abc import Mapping
from typing import NamedTuple

from fedge.settings.runners import NETWORK_RUNNER, NETWORKS, TREE_RUNNER, TREES, RunnerEntry

_NETWORKS_ONLY = {NETWORKS: NETWORK_RUNNER}


class BuiltIn(NamedTuple):
    # Each is a module:Class: the `Task`, and the schema of its `[params]`.
    location: str
    params: str
    # Raised whenever agents with different versions could not train one model together.
    version: int
    # By the kind of model that each serves.
    runners: Mapping[str, RunnerEntry] = _NETWORKS_ONLY


BUILT_IN: dict[str, BuiltIn] = {
    "images": BuiltIn("fedge.tasks.images.task:Images", "fedge.tasks.images.params:Params", 1),
    "reid": BuiltIn("fedge.tasks.reid.task:Reid", "fedge.tasks.reid.params:Params", 1),
    "streams": BuiltIn("fedge.tasks.streams.task:Streams", "fedge.tasks.streams.params:Params", 1),
    "table": BuiltIn(
        "fedge.tasks.table.task:Table",
        "fedge.data.tables.params:Params",
        1,
        {NETWORKS: NETWORK_RUNNER, TREES: TREE_RUNNER},
    ),
}


def task_version(task: str) -> int:
    """0 for a job's own code, which travels with the job."""
    return BUILT_IN[task].version if task in BUILT_IN else 0


def task_runners(task: str) -> Mapping[str, RunnerEntry]:
    """A job's own code is a `fedge.Task`, and so a network."""
    return BUILT_IN[task].runners if task in BUILT_IN else _NETWORKS_ONLY
