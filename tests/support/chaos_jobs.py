"""The jobs that `make chaos` draws, and the weights that each must end on.

Every network keeps a private count of its device's accepted rounds, and trains by it. So a round lost, an update
counted twice, or kept state that ran ahead would change the result for good.
"""

import itertools
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tomli_w
from safetensors.numpy import load_file

from fedge.errors import BadInput
from fedge.job import parse_job
from support.commands import command_line
from support.jobs import write_job
from support.rollouts import write_table

SITES = {"a": {"samples": 1, "step": 1}, "b": {"samples": 3, "step": 10}, "c": {"samples": 4, "step": 100}}
SIZE, MODULUS = 200_000, 8191
# None of them depends on the order of arrival, as fedbuff does.
METHODS = [
    *("fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "scaffold", "median", "trimmed_mean", "gossip", "trees"),
    *("fedprox+fedadam", "fedprox+median"),
]
COMPRESSIONS = ["none", "auto", "float16", "fedpaq"]

_MODEL = f"""
class Counted(Adder):
    def model(self):
        model = nn.Module()
        model.weight, model.rounds = nn.Parameter(torch.arange({SIZE}.0)), nn.Parameter(torch.zeros(()))
        return model
"""
_ARITHMETIC = f"""{_MODEL}
class Job(Counted):
    def train(self, model, data):
        time.sleep(0.05)
        model.rounds.data += 1
        model.weight.data = (model.weight.floor() * 3 + model.rounds * self.site()["step"]) % {MODULUS}
        return {{}}
"""
# Each site is the median of about a third of the weights, so that every update shows under every method.
_DESCENT = f"""{_MODEL}
class Job(Counted):
    def model(self):
        model = super().model()
        model.weight.data /= {SIZE}
        return model

    def dataset(self, path, split):
        return super().dataset(path, "train")

    def loss_of(self, model):
        generator = torch.Generator().manual_seed(1000 * self.site()["step"] + int(model.rounds))
        return (model.weight - torch.randn({SIZE}, generator=generator)).square().sum() / 2

    def train(self, model, data):
        time.sleep(0.05)
        model.rounds.data += 1
        optimizer = self.optimizer(model)
        for _ in range(2):
            optimizer.zero_grad()
            self.loss_of(model).backward()
            optimizer.step()
        return {{}}

    def evaluate(self, model, data):
        return {{"loss": self.loss_of(model).item()}}
"""


@dataclass(frozen=True)
class Draw:
    method: str
    compression: str
    is_secure: bool
    rounds: int

    def __str__(self):
        privacy = "secure" if self.is_secure else "plain"
        return f"{self.method}, compression {self.compression}, {privacy}, {self.rounds} rounds"

    @property
    def has_closed_form(self):
        return (self.method, self.compression) == ("fedavg", "none")

    @property
    def settings(self):
        common = {
            "rounds": self.rounds,
            "agents": {"min": len(SITES)},
            "transfer": {"compression": self.compression},
            "privacy": {"secure_aggregation": self.is_secure},
        }
        if self.method == "trees":
            method = {"name": "trees", "max_depth": 4, "eta": 0.05}
            return common | {"task": "table", "dataset": "table", "method": method, "params": {"label": "y"}}
        # SCAFFOLD refuses momentum, and keeps its control instead.
        momentum = {} if self.method == "scaffold" else {"momentum": 0.5, "keep_optimizer": True}
        train = {} if self.has_closed_form else {"lr": 0.02, **momentum}
        # Few rounds are kept, so that they fit the small disk, and so that faults meet their collection.
        model = {"private": ["rounds"], "keep": 2}
        network = {"task": "task:Job", "dataset": "data", "model": model, "train": train}
        return common | network | {"method": {"name": self.method}}

    def is_accepted(self):
        try:
            parse_job(tomli_w.dumps({"name": "chaos", **self.settings}).encode())
        except BadInput:
            return False
        return True

    def write(self, folder):
        return write_job(folder, _ARITHMETIC if self.has_closed_form else _DESCENT, **self.settings)


def draw_jobs(random, methods, only_secure):
    """Without end. Each method has a turn, and so has the closed form, before any has another."""
    turns = [(method, COMPRESSIONS) for method in methods] + [("fedavg", ["none"])] * ("fedavg" in methods)
    privacies = [True] if only_secure else [False, True]
    while True:
        drawn = []
        for method, compressions in random.sample(turns, len(turns)):
            rounds = random.randint(20, 32)
            draws = [Draw(method, *choice, rounds) for choice in itertools.product(compressions, privacies)]
            if accepted := [draw for draw in draws if draw.is_accepted()]:
                drawn.append(random.choice(accepted))
        if not drawn:
            raise SystemExit("fedge refuses every job that these options allow")
        yield from drawn


def write_datasets(fleet, agent):
    return {"data": fleet.site(agent, **SITES[agent]), "table": write_table(fleet.folder / "table" / agent, agent)}


@contextmanager
def reference(draw, job_folder):
    """A function that returns the right weights. They are worked out meanwhile, from the datasets beside the job."""
    if draw.has_closed_form:
        yield lambda: {"weight": _closed_form(draw.rounds)}
        return
    dataset, out = draw.settings["dataset"], job_folder.with_suffix(".simulated")
    options = ["--dataset", f"{dataset}={job_folder.parent / dataset}", "--split", "folders", "--workers", 1]
    command = command_line("fedge", "simulate", job_folder, *options, "--device", "cpu", "--out", out)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as simulation:

        def weights():
            output, _ = simulation.communicate()
            assert simulation.returncode == 0, f"the simulation failed: {output[-2000:]}"
            return load_file(out / "model.safetensors")

        try:
            yield weights
        finally:
            simulation.terminate()


def _closed_form(rounds):
    weights = np.arange(SIZE, dtype=np.float64)
    for number in range(1, rounds + 1):
        updates = [site["samples"] * ((weights // 1 * 3 + number * site["step"]) % MODULUS) for site in SITES.values()]
        weights = sum(updates) / 8
    return weights.astype(np.float32)
