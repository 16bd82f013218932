"""New job folders, and sample data for them."""

import importlib
import itertools
import os
import re
from pathlib import Path

from fedge.errors import BadInput
from fedge.text import suggest

TEMPLATES = Path(__file__).parent / "templates"


def create_job(folder: Path, template: str) -> list[str]:
    """Returns the names of the files. The job is named after its folder."""
    known = [path.name for path in TEMPLATES.iterdir() if (path / "job.toml").exists()]
    if template not in known:
        raise BadInput(f"there is no template {template!r}; {suggest(template, known)}")
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.resolve().name).strip("._-")[:63] or template
    sources = sorted(path for path in (TEMPLATES / template).iterdir() if path.is_file())
    # The folder may hold the user's own script, and nothing of theirs is overwritten.
    if taken := [source.name for source in sources if os.path.lexists(folder / source.name)]:
        raise BadInput(f"{folder} already has {' and '.join(taken)}; give a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        (folder / source.name).write_text(re.sub(r'\Aname = ".*"', f'name = "{name}"', source.read_text()))
    return [source.name for source in sources]


def folder_for_sample(job: Path) -> Path:
    names = itertools.chain(["data", "sample-data"], (f"sample-data-{number}" for number in itertools.count(2)))
    return next(job / name for name in names if not os.path.lexists(job / name))


def write_sample(template: str, *folders: Path) -> None:
    importlib.import_module(f"fedge_admin.samples.{template}").write_sample(*folders)
