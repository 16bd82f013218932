"""The tasks that come with fedge. Daemons read this table, so it imports none of them."""

from typing import NamedTuple


class BuiltIn(NamedTuple):
    location: str
    # Raised whenever agents with different versions could not train one model together.
    version: int


BUILT_IN: dict[str, BuiltIn] = {
    "images": BuiltIn("fedge.tasks.images.task:Images", 1),
    "reid": BuiltIn("fedge.tasks.reid.task:Reid", 1),
    "streams": BuiltIn("fedge.tasks.streams.task:Streams", 1),
    "table": BuiltIn("fedge.tasks.table.task:Table", 1),
}


def task_version(task: str) -> int:
    """0 for a job's own code, which travels with the job."""
    return BUILT_IN[task].version if task in BUILT_IN else 0
