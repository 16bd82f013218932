"""Which profile, and so which coordinator and which person, a command uses."""

import os
from pathlib import Path
from typing import Annotated

import typer

_given: list[Path] = []


def _note(file: Path | None) -> None:
    _given.extend(filter(None, [file]))


# Taken before or after the subcommand. Parsing it is enough: commands do not pass it on.
ProfileOption = Annotated[
    Path | None,
    typer.Option(
        "--profile", metavar="FILE", callback=_note, help="Default: FEDGE_PROFILE, else the XDG config folder."
    ),
]


def profile_path() -> Path:
    default = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "fedge", "profile.toml")
    return Path(_given[-1] if _given else os.environ.get("FEDGE_PROFILE") or default).expanduser()
