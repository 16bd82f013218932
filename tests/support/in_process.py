"""The real plan and the real task runner in this process: a round costs milliseconds, so numbers can be checked."""

import io
import itertools
import sys
import types
from dataclasses import replace
from pathlib import Path

import safetensors.numpy
import tomli_w
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge
from fedge.blob import Blob
from fedge.job import parse_job
from fedge.methods.exchange import Ask, Compute, Computed, Replies, Reply
from fedge.pytorch.site import Site
from fedge.worker.choice import choose_runner
from fedge.worker_messages import Request, Setup
from fedge_coordinator.rounds.plan import plan_job
from fedge_coordinator.rounds.record import Tally

_numbers = itertools.count()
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


class Run:
    """`present(round)` names the agents that take part, and `tamper(reply, start)` may change an update."""

    def __init__(self, folder, task, sites, present=None, tamper=None, **settings):
        self.folder = folder / f"run-{next(_numbers)}"
        self.folder.mkdir()
        module = types.ModuleType(f"task_{next(_numbers)}")
        module.Job = type("Job", (task,), {"sites": sites})
        sys.modules[module.__name__] = module
        text = tomli_w.dumps({"name": "j", "task": f"{module.__name__}:Job", "dataset": "d", "rounds": 3} | settings)
        (self.folder / "job.toml").write_text(text)
        self.job = parse_job(text.encode()).with_files({path.name: path.read_bytes() for path in folder.glob("*.csv")})
        self.sites, self.records, self.checkpoints, self.kept, self.asks = sites, [], [], {}, []
        self._present, self._tamper = present or (lambda _: sites), tamper

    def play(self, through=None):
        """Go on from the last commit, with new runners as after a restart of everything."""
        self._runners = {}
        last, schema = (self.checkpoints[-1], self.checkpoints[0].blobs["schema"]) if self.checkpoints else (None, None)
        plan, answer = plan_job(self.job, last, schema, lambda: self.folder / f"file-{next(_numbers)}"), None
        while not self.checkpoints or self.checkpoints[-1].round != through:
            try:
                step = plan.send(answer)
            except StopIteration as end:
                self.reason = end.value
                break
            if isinstance(step, Ask):
                self.asks.append(step)
                agents = self._present(step.round) if step.round else self.sites
                answer = Replies(self._answer(step, a) for a in sorted(agents) if not step.only or a in step.only)
            elif isinstance(step, Compute):
                answer = self._compute(step)
            else:
                self.checkpoints.append(step.checkpoint)
                self.records += [Tally().record(step, 1)] if step.checkpoint.round else []
                answer = step.checkpoint.blobs
        return self

    def weights(self, number=-1, blob="model"):
        return safetensors.numpy.load(self.checkpoints[number].blobs[blob].read())

    def metric(self, name):
        return [record["metrics"].get(name) for record in self.records]

    def call(self, agent, request, blobs, **more_outputs):
        if agent not in self._runners:
            self._runners[agent] = choose_runner(Setup(str(self.folder), str(self.folder), agent), lambda *_: None)
            self._runners[agent].runner.site = agent and Site(agent, Path(agent))
        inputs = {name: io.BytesIO(blob.read()) for name, blob in blobs.items()}
        inputs |= {"kept": io.BytesIO(self.kept[agent])} if agent in self.kept else {}
        outputs = {"result": io.BytesIO(), "kept": io.BytesIO(), **more_outputs}
        report = self._runners[agent].run(request, inputs, outputs)
        self.kept |= {agent: kept} if (kept := outputs["kept"].getvalue()) else {}
        return report, Blob.of(outputs["result"].getvalue())

    def _compute(self, step):
        """The coordinator's datasets lie beside the run's folder."""
        options = {**step.options, "dataset": str(self.folder.parent / str(step.dataset))}
        is_warm = not step.round and self.job.model.weights
        weights = {"weights": Blob.from_file(Path(self.job.model.weights))} if is_warm else {}
        more = {name: io.BytesIO() for name in step.more_outputs}
        report, result = self.call(None, Request(step.kind, step.round, options), {**step.inputs, **weights}, **more)
        written = {name: Blob.of(file.getvalue()) for name, file in more.items() if file.getvalue()}
        return Computed(result, report.metrics, written)

    def _answer(self, ask, agent):
        inputs = ask.inputs_of(agent)
        report, payload = self.call(agent, Request(ask.kind, ask.round, dict(ask.options)), inputs)
        reply = Reply(agent, report.samples, report.metrics, 0.1, payload)
        if self._tamper and ask.kind == "train":
            reply = replace(reply, payload=self._tamper(reply, inputs["model"]))
        return ask.check(reply)
