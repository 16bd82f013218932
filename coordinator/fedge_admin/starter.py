"""New job folders, and sample data for them."""

import importlib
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
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise BadInput(f"{folder} is not empty; give a new folder")
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.resolve().name).strip("._-")[:63] or template
    sources = sorted(path for path in (TEMPLATES / template).iterdir() if path.is_file())
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        (folder / source.name).write_text(re.sub(r'\Aname = ".*"', f'name = "{name}"', source.read_text()))
    return [source.name for source in sources]


def write_sample(template: str, *folders: Path) -> None:
    importlib.import_module(f"fedge_admin.samples.{template}").write_sample(*folders)
