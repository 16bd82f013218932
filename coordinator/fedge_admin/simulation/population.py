"""From `--split` and `--agents` to the agents' names and where their data is."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from fedge.errors import BadInput
from fedge_admin.simulation.columns import split_by_column
from fedge_admin.simulation.options import Options
from fedge_admin.virtual.splits import Split, site_folders

_DEFAULT_AGENTS = 10
_FORMS = "iid, dirichlet:A (A above 0, such as 0.5), labels:K, column:NAME or folders"


@dataclass(frozen=True)
class Population:
    agents: list[str]
    # None for one agent that has the whole dataset, as a device has.
    split: Split | None
    dataset: Path


def populate(dataset: Path, options: Options, spare_folder: Path) -> Population:
    kind, _, argument = options.split.partition(":")
    kind = kind.strip().lower()
    if kind == "column" and argument:
        split_by_column(dataset, argument, spare_folder)
        file = dataset.name if dataset.is_file() else ""
        return _from_folders(spare_folder, options.agents, f"the column {argument!r} has values for", file)
    if kind == "folders" and not argument:
        return _from_folders(dataset, options.agents, f"{dataset} has sub-folders for")
    is_number = re.fullmatch(r"\d+" if kind == "labels" else r"(\d+\.?\d*|\.\d+)(e-?\d+)?", argument.strip())
    value = float(argument) if is_number else 0
    if not ((kind == "iid" and not argument) or (kind in ("dirichlet", "labels") and 0 < value < math.inf)):
        raise BadInput(f"--split takes {_FORMS}, not {options.split!r}")
    split = Split(kind, options.agents or _DEFAULT_AGENTS, value)
    return Population(split.names, split, dataset)


def _from_folders(root: Path, wanted: int | None, has: str, file: str = "") -> Population:
    agents = site_folders(root) if root.is_dir() else []
    if not agents:
        raise BadInput(f"--split folders needs one sub-folder for each agent, and {root} has none")
    if wanted not in (None, len(agents)):
        raise BadInput(f"--agents is {wanted}, but {has} {len(agents)} agents; leave --agents out")
    return Population(agents, Split("folders", file=file), root)
