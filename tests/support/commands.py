"""The installed commands, run as a user would."""

import os
import subprocess
import sys
import time
from pathlib import Path


def command_line(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def run(name, *arguments, status=0, env=None, **options):
    """Check the exit status, and that no traceback of ours got out."""
    done = subprocess.run(
        command_line(name, *arguments), capture_output=True, text=True, env=os.environ | (env or {}), **options
    )
    assert status is None or done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "fedge/command.py" not in done.stderr, done.stderr
    return done


def eventually(condition, seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value
