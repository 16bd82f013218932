"""A device's training and test tables, as facts and as encoded rows."""

from pathlib import Path
from typing import Any

from fedge import facts
from fedge.data.tables.params import Params
from fedge.data.tables.reader import Table, read_split
from fedge.data.tables.schema import Encoded, Schema, describe
from fedge.worker.steps import reading


class Tables:
    def __init__(self, root: Path, params: Params) -> None:
        self._root, self._params = root, params
        self._facts: dict[Path, Any] = {}
        # The table last described, which is about to be wanted again.
        self._latest: dict[Path, Table | None] = {}

    @reading()
    def facts(self, agent: str) -> Any:
        if (path := self._path(agent)) not in self._facts:
            table = read_split(path, "train", self._params)
            assert table is not None
            self._facts[path], self._latest = facts.encode(describe(table, self._params)), {path: table}
        return self._facts[path]

    def use(self, schema: Schema) -> None:
        """Call this before `rows`."""
        self._schema = schema

    @reading()
    def rows(self, agent: str, part: str) -> Encoded | None:
        """`part` is "train" or "test"."""
        path = self._path(agent)
        is_at_hand = part == "train" and path in self._latest
        table = self._latest.pop(path) if is_at_hand else read_split(path, part, self._params)
        return None if table is None else self._schema.encode(table, part, by_column=True)

    def _path(self, agent: str) -> Path:
        return self._root
