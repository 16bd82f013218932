"""Torch tasks on the driver: a round costs milliseconds, so numbers can be checked."""

import sys
import types
from pathlib import Path

import tomli_w
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge
from fedge.blob import Blob
from fedge.job import parse_job
from support.driver import Driver, new_folder

# These models are tiny, and threads would only wait for each other.
torch.set_num_threads(1)


class Given(fedge.Task):
    """Its data is `sites[agent]`: (x, y) to train on, or (x, y, test x, test y)."""

    sites: dict

    def dataset(self, path, split):
        self.agent = path.name
        columns = self.sites[path.name][:2] if split == "train" else self.sites[path.name][2:]
        return TensorDataset(*map(torch.as_tensor, columns)) if columns else None


class Line(Given):
    """Least squares in float64, from zero weights."""

    def model(self):
        model = nn.Linear(len(next(iter(self.sites.values()))[0][0]), 1, bias=False).double()
        nn.init.zeros_(model.weight)
        return model


class Run(Driver):
    """`task` is a class or a built-in task's name, and `settings` are those of job.toml, with a quorum of one."""

    def __init__(self, folder, task, sites, present=None, tamper=None, driving=None, **settings):
        own, self.sites = new_folder(folder), sites
        if not isinstance(task, str):
            module = sys.modules[name] = types.ModuleType(name := f"task_{own.name.replace('-', '_')}")
            module.Job, task = type("Job", (task,), {"sites": sites}), f"{name}:Job"
        settings["agents"] = {"min": 1} | settings.get("agents", {})
        text = tomli_w.dumps({"name": "j", "task": task, "dataset": "d", "rounds": 3} | settings)
        (own / "job.toml").write_text(text)
        job = parse_job(text.encode()).with_files({path.name: path.read_bytes() for path in folder.glob("*.csv")})
        weights = job.model.weights and Blob.from_file(Path(job.model.weights))
        paths = {agent: Path(agent) for agent in sites}
        super().__init__(own, job, paths, present=present, tamper=tamper, weights=weights, **driving or {})
