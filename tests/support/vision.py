"""The built-in image tasks, run in this process on real folders."""

import tarfile
from pathlib import Path

import onnxruntime
import pytest

from fedge.worker_messages import Request
from support.in_process import Run

REPOSITORY = Path(__file__).parents[2]


class BuiltInRun(Run):
    """Each agent is named by its dataset's path."""

    def __init__(self, folder, task, paths, **settings):
        super().__init__(folder, task, dict.fromkeys(map(str, paths)), **settings)

    def exported(self):
        blobs = {**self.blobs(0), **self.blobs()}
        return onnxruntime.InferenceSession(self.call("", Request("export", 1, {"metadata": {}}), blobs)[1].read())

    def site(self, path, number=-1):
        return self.records[number]["sites"][str(path)]


def shared_file(name):
    path = REPOSITORY.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs {path}")
    return path


def unpack(name, folder):
    with tarfile.open(shared_file(f"data/{name}")) as archive:
        archive.extractall(folder, filter="data")
    return folder
