"""A dataset's inputs by name: files, unless the device's owner has named a socket."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fedge.data.tables import cells
from fedge.data.tables.params import Params
from fedge.data.tables.reader import read_table
from fedge.errors import FedgeError
from fedge.streams.group import Block
from fedge.streams.remote import Remote
from fedge.tensors.layout import Array
from fedge.worker_messages import REMOTE_INPUTS

_DELIMITERS = {".npy": None, ".txt": None, ".csv": ",", ".tsv": "\t"}
_BLOCK_ROWS = 4096


class Inputs:
    def __init__(self, dataset: Path, deadline: float = 30) -> None:
        self._dataset, self._deadline, named = dataset, deadline, Path.home() / REMOTE_INPUTS
        self._sockets: dict[str, str] = json.loads(named.read_text()) if named.exists() else {}
        self._remotes: list[Remote] = []

    @property
    def waited(self) -> float:
        """Seconds spent waiting for providers."""
        return sum(remote.waited for remote in self._remotes)

    def sensor(self, recording: Path, name: str, every: int = 1) -> Iterable[Block]:
        return self._remote(recording, name) or read_blocks(_file(recording, name), every)

    def labels(self, recording: Path, name: str) -> Iterable[Block]:
        return self._remote(recording, name) or read_labels(_file(recording, name))

    def _remote(self, recording: Path, name: str) -> Remote | None:
        if name not in self._sockets:
            return None
        served_as = str(recording.relative_to(self._dataset) / name)
        self._remotes.append(Remote(self._sockets[name], served_as, self._deadline))
        return self._remotes[-1]


def read_blocks(path: Path, every: int = 1) -> Iterator[Block]:
    """The rows of a .npy, .csv, .tsv or .txt file of numbers. Each row covers `every` indices, from 0."""
    try:
        rows = np.load(path, mmap_mode="r") if path.suffix.lower() == ".npy" else _text_rows(path)
        for first in range(0, len(rows), _BLOCK_ROWS):
            data = np.array(rows[first : first + _BLOCK_ROWS], np.float32)
            yield Block(first * every, (first + len(data)) * every - 1, data)
    except (ValueError, TypeError, EOFError) as error:
        near = f" near row {match[1]}" if (match := re.search(r" at row (\d+)", str(error))) else ""
        raise FedgeError(
            f"{path.name} is not a table of numbers{near}; it needs rows of one width, with decimal points, in UTF-8"
        ) from None


def read_labels(path: Path) -> list[Block]:
    """A table with the columns start, end and label, in any order of rows."""
    names = ["start", "end", "label"]
    table = read_table(path, Params(label="label", columns=names, features=names[:2], kind="classification"))
    start, end, label = (table.columns[name] for name in names)
    if "text" in (start.kind, end.kind) or (np.r_[start.values, end.values] % 1).any():
        raise FedgeError(f"{path.name}: start and end must be whole numbers in every row")
    rows = zip(start.values.tolist(), end.values.tolist(), label.values.tolist(), strict=True)
    return sorted(Block(int(a), int(b), (label.words or ())[int(word)]) for a, b, word in rows if word == word)


def _text_rows(path: Path) -> Array:
    delimiter = _DELIMITERS.get(path.suffix.lower())
    with path.open(encoding="utf-8-sig") as file:
        if any(cells.number(cells.fold(cell), ".") is not None for cell in file.readline().split(delimiter)):
            file.seek(0)
        return np.loadtxt(file, np.float32, delimiter=delimiter, quotechar='"', ndmin=2)


def _file(recording: Path, name: str) -> Path:
    found = [p for p in recording.iterdir() if p.stem.lower() == name.lower() and p.suffix.lower() in _DELIMITERS]
    if len(found) != 1:
        raise FedgeError(
            f"the input {name!r} has {len(found)} files; it needs one {name}.csv (or .tsv, .txt, .npy), "
            "or a socket under [remote] in agent.toml"
        )
    return found[0]
