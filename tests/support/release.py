"""A fleet as the last release left it, and what must hold when today's code takes it over.

The release is taken from git's history, and driven only through its commands. Change nothing here to suit new code:
users have the folders and the jobs that this makes.
"""

import shutil
import subprocess

import numpy as np
import pytest

from support.by_commands import COORDINATOR, FleetByCommands
from support.commands import eventually
from support.installs import CHECKOUT

COMMIT = "989954f"
EVERYBODY = COORDINATOR, "a", "b"
# Large enough to be kept in files, not in rows.
SIZE, ROUNDS, STEPS = 20_000, 4, {"a": 1, "b": 3}
# Each round, a device adds its step to its private `own`, and then `own` to every shared weight. So the shared
# weights show whether any private tensor was ever lost, or advanced twice.
TASK = f"""
import time

import torch
from torch import nn

import fedge


class Personal(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.own = nn.Linear({SIZE}, 1), nn.Parameter(torch.zeros(1))
        nn.init.zeros_(self.shared.weight), nn.init.zeros_(self.shared.bias)

    def forward(self, inputs):
        return self.shared(inputs) + 1000 * self.own


class Plain(fedge.Task):
    def model(self):
        print(f"built by {{fedge.__file__}}")
        return Personal()

    def dataset(self, path, split):
        self.path = path
        return [(torch.ones({SIZE}), torch.ones(1))] if split == "train" else None

    def loss(self, output, target):
        return nn.functional.l1_loss(output, target)

    def example_input(self):
        return torch.zeros(1, {SIZE})


class Counting(Plain):
    def train(self, model, data):
        print(f"round {{self.round}} trained by {{fedge.__file__}}")
        while (self.path / f"gate-{{self.round}}").exists():
            self.progress(1, 2)
            time.sleep(0.02)
        model.own.data += float((self.path / "step").read_text())
        for parameter in model.shared.parameters():
            parameter.data += model.own.data
        return {{"loss": 1.0}}
"""
JOBS = {
    "common": 'task = "task:Counting"\nrounds = 1',
    "personal": f'task = "task:Counting"\nrounds = {ROUNDS}\n[model]\nprivate = ["own"]',
    "corrected": 'task = "task:Plain"\nrounds = 2\n[method]\nname = "scaffold"\n[train]\nlr = 1e-6\nmomentum = 0.0',
}


def shared_after(rounds):
    """The mean of `own` is 2, 4, 6 and so on."""
    return rounds * (rounds + 1)


class ReleasedFleet(FleetByCommands):
    """`common` is complete and promoted. `personal` is in round 3, which a has trained and b has not."""

    def __init__(self, folder):
        self.code = _check_out(folder / "release")
        self.released = {"PYTHONPATH": ":".join(str(self.code / part) for part in ("core", "agent", "coordinator"))}
        # The compiled files show which modules have been run.
        self.released |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}
        super().__init__(folder, self.released)
        self.backup = folder / "released.tar"

    def make(self, *store):
        self.init(*store)
        self.start(COORDINATOR)
        for name, step in STEPS.items():
            (data := self.folder / f"data-{name}").mkdir()
            (data / "step").write_text(str(step))
            self.join(name, data)
            self.start(name)
        self.submit("common", "--wait")
        self.fedge("model", "promote", "common", "--wait")
        (self.folder / "data-b/gate-3").touch()
        self.submit("personal")
        self.until("personal", lambda job: "round 3: 1 of 2 updates in; waiting for b, step" in job["reason"])
        self.history = self.fedge("job", "show", "personal")["rounds"]
        self.audit = self._audited()
        self.coordinator("backup", self.backup)
        self._check_that_it_was_the_release()
        self.stop(*EVERYBODY)
        (self.folder / "data-b/gate-3").unlink()
        for name in EVERYBODY:
            _copy(self.folder / name, self.folder / "as-released" / name)

    def rewind(self):
        """Every state folder is as the release left it, and today's code is used from here on."""
        self.stop(*list(self.processes))
        for name in EVERYBODY:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            _copy(self.folder / "as-released" / name, self.folder / name)
            with (self.folder / f"{name}.log").open("a") as log:
                log.write("rewound\n")
        self.build = {}

    def start_released(self, name):
        self.build = self.released
        self.start(name)
        self.build = {}

    def submit(self, name, *options):
        (folder := self.folder / "jobs" / name).mkdir(parents=True, exist_ok=True)
        (folder / "task.py").write_text(TASK)
        (folder / "job.toml").write_text(f'name = "{name}"\ndataset = "data"\n{JOBS[name]}\n[agents]\nmin = 2\n')
        return self.fedge("job", "submit", folder, *options)

    def last_trainer(self, device):
        """The file of the `fedge` that the device's worker last trained with."""
        return self.log(device).rpartition("trained by ")[2].partition("\n")[0]

    def check_that_all_goes_on(self):
        job = self.until("personal", lambda job: job["state"] == "completed")
        assert [(each["round"], each["agents"]) for each in job["rounds"]] == [(n, ["a", "b"]) for n in (1, 2, 3, 4)]
        assert [each["metrics"] for each in job["rounds"][:2]] == [each["metrics"] for each in self.history]
        for number in (2, ROUNDS):
            weights = self.weights("personal", number)
            assert weights.keys() == {"shared.weight", "shared.bias"}
            assert all(np.all(tensor == shared_after(number)) for tensor in weights.values())
        assert self.audit <= self._audited()

        # A new device can only have the promoted model from the coordinator's store.
        shutil.rmtree(self.folder / "new", ignore_errors=True)
        self.join("new", self.folder / "data-a")
        self.start("new")
        eventually((self.folder / "new/models/common/current.onnx").exists)
        assert [self.prediction(device, "common", SIZE) for device in ("a", "b", "new")] == [2002] * 3
        self.stop("new")

        self.fedge("model", "promote", "personal")
        for device, step in STEPS.items():
            expected = shared_after(ROUNDS) + 1000 * ROUNDS * step
            eventually((self.folder / device / "models/personal/current.onnx").exists)
            assert self.prediction(device, "personal", SIZE) == expected
        self.coordinator("verify")

    def _audited(self):
        return {(entry["time"], entry["who"], entry["action"], entry["target"]) for entry in self.fedge("audit")}

    def _check_that_it_was_the_release(self):
        for module in ("fedge_coordinator/daemon", "fedge_agent/daemon", "fedge_admin/client"):
            package, name = module.split("/")
            assert list(self.code.glob(f"*/{package}/__pycache__/{name}.*.pyc")), module
        own = str(self.code / "core/fedge/__init__.py")
        assert self.last_trainer("a") == self.last_trainer("b") == own
        assert f"built by {own}" in self.log(COORDINATOR) + str(self.fedge("job", "logs", "personal"))


def _copy(source, target):
    shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns("*.sock"))


def _check_out(folder):
    if not shutil.which("git"):
        pytest.skip("needs git")
    archive = subprocess.run(
        ["git", "archive", COMMIT, "core", "agent", "coordinator"], cwd=CHECKOUT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"needs commit {COMMIT} in git's history: {archive.stderr.decode().strip()}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
