"""Small disks that can be filled."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest


@contextmanager
def small_disk(folder, size="48m"):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], capture_output=True).returncode:
        pytest.skip("needs root, to mount a small disk")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(path):
    with path.open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(2**16))


def leave_room(folder, megabytes):
    """Resize a small disk, so that this much of it is free."""
    size = shutil.disk_usage(folder).used + megabytes * 2**20
    subprocess.run(["mount", "-o", f"remount,size={size}", folder], check=True)
