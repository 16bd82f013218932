"""A virtual environment for each peer, made on first use."""

import os
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from harness import CACHE, Lab

_PINS = {
    "flower": {"flwr": "1.42.0"},
    "flare": {"nvflare": "2.9.0", "torch": "2.13.0"},
    "flower-simulation": {"flwr": "1.42.0", "ray": "2.55.1", "torch": "2.13.0"},
    "xgboost": {"xgboost": "3.2.0"},
    "pfl": {"pfl": "0.6.0", "torch": "2.13.0"},
}


def ensure(peer: str) -> Path:
    """Return the peer's environment. This may need the network, so call it before `isolated`."""
    venv = CACHE / peer
    packages = sysconfig.get_path("purelib", "venv", {"base": str(venv)})
    installed = {found.name: found.version.partition("+")[0] for found in metadata.distributions(path=[packages])}
    if not _PINS[peer].items() <= installed.items():
        pins = [f"{name}=={version}" for name, version in _PINS[peer].items()]
        print(f"Installing {' '.join(pins)} in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/python", "-m", "pip", "install", "--quiet", *pins], stdout=sys.stderr, check=True)
    return venv


def activate(lab: Lab, venv: Path) -> None:
    lab.env["PATH"] = f"{venv / 'bin'}{os.pathsep}{lab.env['PATH']}"
