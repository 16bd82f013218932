"""Small jobs whose right answer can be worked out on paper."""

import json
import textwrap

import tomli_w

# Each round adds the device's `step` to every weight. A device's data is its site.json, read anew each round, so a
# test can steer it: samples, step, sleep (seconds, in training), gate (training waits while that file exists).
ADDER = """
import json
import time

import torch
from torch import nn

import fedge


class Adder(fedge.Task):
    def model(self):
        model = nn.Linear(self.params.get("size", 4), 1)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        return model

    def dataset(self, path, split):
        self.path = path
        return range(self.site().get("samples", 1)) if split == "train" else None

    def site(self):
        return json.loads((self.path / "site.json").read_text())

    def train(self, model, data):
        site = self.site()
        print(f"training round {self.round}")
        time.sleep(site.get("sleep", 0))
        while (self.path / "gate").exists() or (self.path / f"gate-{self.round}").exists():
            self.progress(1, 2)
            time.sleep(0.02)
        for parameter in model.parameters():
            parameter.data += float(site.get("step", 1))
        return {"loss": 1 / self.round}

    def example_input(self):
        return torch.zeros(1, self.params.get("size", 4))
"""


def write_job(folder, code="class Job(Adder): pass", **settings):
    """A job whose task is the class Job in `code`, which may build on Adder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "task.py").write_text(ADDER + "\n\n" + textwrap.dedent(code))
    defaults = {"name": folder.name, "task": "task:Job", "dataset": "data", "rounds": 2}
    (folder / "job.toml").write_text(tomli_w.dumps(defaults | settings))
    return folder


def write_site(folder, **site):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "site.new").write_text(json.dumps(site))
    (folder / "site.new").replace(folder / "site.json")
    return folder
