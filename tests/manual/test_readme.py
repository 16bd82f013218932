"""The README's commands, cut out of it and given to a shell."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from fedge_admin.loopback import free_port_pair
from support.commands import run
from support.installs import CHECKOUT
from support.manual import blocks, read, section

README = read("README.md")


def shell(script, folder):
    """Its output. It stops at the first failure, and what it left running is ended."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "FEDGE_"))}
    environment |= {"HOME": str(folder), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with (folder / "output").open("w") as log:
        process = subprocess.Popen(
            ["bash", "-exc", script], cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        assert process.wait() == 0, (folder / "output").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return (folder / "output").read_text()


def replaced(text, replacements):
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


def test_the_first_two_commands_are_the_demo_and_these_tests():
    """Running them would install fedge again and start this suite. tests/fleet runs the demo."""
    first, *others = blocks(README, "sh")
    assert len(others) == 2, "a new block of commands needs a test here"
    planned = subprocess.check_output(["bash", "-ec", first.replace("make", "make -n")], cwd=CHECKOUT, text=True)
    assert ".venv/bin/fedge demo" in planned and ".venv/bin/pytest" in planned


def test_a_job(tmp_path):
    text = section(README, "A job")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    assert "all 15 rounds done" in shell(*blocks(text, "sh"), tmp_path)
    assert blocks(text, "python") == [(tmp_path / "my-job/task.py").read_text()]
    written = tomllib.loads((tmp_path / "my-job/job.toml").read_text())
    assert tomllib.loads(*blocks(text, "toml")).items() <= written.items()


@pytest.mark.slow
def test_a_fleet(tmp_path):
    """Each device is a home folder."""
    text, data = section(README, "A fleet"), {"/path/to/data": str(tmp_path / "my-job/data")}
    run("fedge", "new", tmp_path / "my-job")
    local = {
        "fl.example.org": f"127.0.0.1 --port {free_port_pair()}",
        " &\n": " --metrics off &\n",
        "--uses 2": "--uses 2 >token",
        "TOKEN": '"$(cat token)" --name "$device"',
    }
    before, joining, after, predicting = replaced(*blocks(text, "sh"), local | data).split("\n\n")
    on_each = "for device in pi-1 pi-2; do (\nHOME=$PWD/$device; unset FEDGE_PROFILE\n{}\n) done".format
    shell(
        "\n".join([before, on_each(joining), after, on_each(predicting), "fedge job show my-job --json >job.json"]),
        tmp_path,
    )
    job = json.loads((tmp_path / "job.json").read_text())
    assert job["rounds"][-1]["agents"] == ["pi-1", "pi-2"] and (tmp_path / "model.onnx").exists()

    (tmp_path / "app.py").write_text(replaced(*blocks(text, "python"), data))
    labels = np.load(tmp_path / "my-job/data/test.npz")["labels"]
    for device in ("pi-1", "pi-2"):
        printed = shell(f"set +x; HOME=$PWD/{device} python app.py", tmp_path).partition("[")[2].partition("]")[0]
        assert (np.array(printed.split(), int) == labels).mean() > 0.9


@pytest.mark.slow
def test_an_existing_script_as_the_manual_wraps_it(tmp_path):
    run("fedge", "new", tmp_path)
    (tmp_path / "task.py").rename(tmp_path / "digits.py")
    (tmp_path / "my_script.py").write_text(
        "from digits import Digits\n"
        "Net = Digits().model\n"
        "def load(path, train): return Digits().dataset(path, 'train' if train else 'test')\n"
    )
    (tmp_path / "task.py").write_text(
        *blocks(section(read("docs/writing-a-task.md"), "From an existing script"), "python")
    )
    job = (tmp_path / "job.toml").read_text().replace("task:Digits", "task:Mine")
    (tmp_path / "job.toml").write_text(job + '[method]\nname = "fedprox"\n')
    checked = json.loads(run("fedge", "check", tmp_path, "--dataset", f"digits={tmp_path}/data", "--json").stdout)
    assert checked["metrics"]["accuracy"] > 0.7
