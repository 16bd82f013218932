from pathlib import Path
from typing import Any

from fedge.pytorch.task import Task
from fedge.worker.steps import reading


class Site:
    """One agent's data. A device's worker serves one site, and a simulation's worker many."""

    def __init__(self, agent: str, path: Path) -> None:
        self.agent, self.path = agent, path
        # The runner's: what it has read here, and under which pooled facts.
        self.loaded: dict[str, Any] = {}
        self.loaded_under: Any = None

    def dataset(self, task: Task, split: str) -> Any:
        with reading():
            return task.dataset(self.path, split)

    def describe(self, task: Task) -> Any:
        with reading():
            return task.describe(self.path)
