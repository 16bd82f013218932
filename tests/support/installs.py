"""fedge as users install it: from wheels, into environments of their own."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[2]
DEPENDENCIES = [
    Requirement(line) for line in tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
]
# Another torch would bring gigabytes of CUDA, so every environment borrows the installed one.
BESIDE_TORCH = [requirement for requirement in DEPENDENCIES if requirement.name != "torch"]


def call(*command, **options):
    """The output of a command that must succeed, and that cannot import from the checkout."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, f"{command}: exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def pip(*arguments, environment=None):
    return call(sys.executable, "-m", "pip", *(["--python", environment] if environment else []), *arguments)


def make_environment(folder, borrowed):
    """A virtual environment that also sees the packages in the folder `borrowed`."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")
    return folder


def link_installed(name, folder):
    """Put an installed distribution in `folder`, with all that it needs."""
    installed = distribution(name)
    for file in installed.files:
        source, target = installed.locate_file(file), folder / file
        if ".." not in file.parts and source.is_file() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            (os.link if source.stat().st_dev == folder.stat().st_dev else shutil.copy)(source, target)
    for requirement in map(Requirement, installed.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link_installed(requirement.name, folder)
