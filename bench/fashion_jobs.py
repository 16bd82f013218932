"""The Fashion-MNIST examples, simulated with changed settings."""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from fedge_admin.simulation import simulate

EXAMPLES = Path(__file__).parents[1] / "examples"


def prepare(folder: Path) -> Path:
    """The whole dataset in one folder, for the simulator to split."""
    subprocess.run([sys.executable, EXAMPLES / "fashion_mnist/prepare.py", folder, "--devices", "1"], check=True)
    return folder / "pi-1"


def simulated_rounds(example: str, changes: dict[str, Any], data: Path, **options: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        job = shutil.copytree(EXAMPLES / example, Path(name, "job"))
        (job / "job.toml").write_text(tomli_w.dumps(tomllib.loads((job / "job.toml").read_text()) | changes))
        done = simulate(job, data, quiet=True, **options)
    assert done["state"] == "completed", done["reason"]
    return done["rounds"]
