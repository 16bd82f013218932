"""The tasks that come with fedge. Daemons read this table, so it imports none of them."""

from typing import NamedTuple


class BuiltIn(NamedTuple):
    # Each is a module:Class: the `Task`, and the schema of its `[params]`.
    location: str
    params: str
    # Raised whenever agents with different versions could not train one model together.
    version: int


BUILT_IN: dict[str, BuiltIn] = {
    "images": BuiltIn("fedge.tasks.images.task:Images", "fedge.tasks.images.params:Params", 1),
    "reid": BuiltIn("fedge.tasks.reid.task:Reid", "fedge.tasks.reid.params:Params", 1),
    "streams": BuiltIn("fedge.tasks.streams.task:Streams", "fedge.tasks.streams.params:Params", 1),
    "table": BuiltIn("fedge.tasks.table.task:Table", "fedge.data.tables.params:Params", 1),
}


def task_version(task: str) -> int:
    """0 for a job's own code, which travels with the job."""
    return BUILT_IN[task].version if task in BUILT_IN else 0
