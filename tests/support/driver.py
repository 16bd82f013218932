"""The one driver for tests in this process: the real plan, round machine and runners, on the simulator's clock."""

import asyncio
import io
import itertools
import json
import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import safetensors.numpy
import tomli_w

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.reply import Reply
from fedge.exchange.script import Computed
from fedge.job import parse_job
from fedge.worker.choice import choose_runner
from fedge.worker_messages import Request, Setup
from fedge_admin.simulation import run as simulation
from fedge_admin.simulation.options import Conditions, Options
from fedge_admin.simulation.scratch import Scratch
from fedge_coordinator.rounds.attendance import Attendance
from fedge_coordinator.rounds.retry import retrying

_numbers = itertools.count()
# In one round. No job needs nearly so many, so a script that loops fails its test rather than hang.
MOST_EXCHANGES = 600


def job_with(**tables):
    return parse_job(tomli_w.dumps({"name": "j", "task": "t:T", "dataset": "d", "rounds": 3} | tables).encode())


def new_folder(parent):
    (folder := parent / f"run-{next(_numbers)}").mkdir()
    return folder


class Scripted(Conditions):
    """`present(round)` names the agents that are online, and `outage(agent, work)` drops one for so many seconds."""

    def __init__(self, job, agents, present=None, outage=None, seconds=None, upload=None):
        super().__init__(Options(), job, agents)
        self._agents, self._present = agents, present or (lambda number: agents)
        self._outage, self._seconds = outage or (lambda agent, work: 0), seconds or (lambda agent, work: 0.1)
        self._upload, self._absent = upload or (lambda agent, size: 0), set()

    def begin_round(self, number):
        for agent in self._absent:
            del self.back_at[agent]
        self._absent = set(self._agents) - set(self._present(number) or ())
        self.back_at |= dict.fromkeys(self._absent, math.inf)

    def note_invitation(self, agent, work, now):
        if seconds := self._outage(agent, work):
            self.back_at[agent] = now + seconds

    def work_seconds(self, agent, work, samples, measured):
        return self._seconds(agent, work)

    def link_seconds(self, agent, size):
        return self._upload(agent, size)


class _KeepingAll(Scratch):
    """It lists the files that were `made` other than as a worker's output."""

    def __init__(self, folder):
        super().__init__(folder)
        self.made = []

    def new_file(self):
        self.made.append(super().new_file())
        return self.made[-1]

    def output(self, purpose):
        return super().new_file()

    def on_disk(self, blob):
        return blob

    def keep_only(self, blobs):
        pass


class _Paused(Exception):
    pass


class Driver(simulation.Run):
    """`paths` has each agent's dataset, and `folder` the job.toml. The other arguments are those of Scripted, and:

    `before(driver, ask)` runs before each exchange, `fault(agent, request)` may raise in place of an agent's work,
    and `tamper(reply, start)` may change an update.
    """

    def __init__(self, folder, job, paths, before=None, fault=None, tamper=None, weights=None, **conditions):
        self.folder, self.paths, self.runners = folder, paths, {}
        # Each Ask with its replies, which is all that the coordinator ever sees, and each Commit.
        self.seen, self.commits = [], []
        # As the agents raised them. A simulation's reasons add what a device would keep to itself.
        self.errors = []
        self._before, self._fault, self._tamper, self._weights = before, fault, tamper, weights
        self._through, self.exchanges = None, Counter()
        stage = SimpleNamespace(
            pool=SimpleNamespace(call=self._work),
            local_worker=SimpleNamespace(compute=self._compute),
            files=SimpleNamespace(bundle=Blob.of(b"")),
            population=SimpleNamespace(agents=list(paths), split=None),
            new_scratch=lambda: _KeepingAll(new_folder(folder)),
        )
        super().__init__(stage, job, list(paths), Options())
        self.fleet.conditions, self.new_file = Scripted(job, list(paths), **conditions), self._scratch.new_file

    @property
    def made(self):
        return self._scratch.made

    @property
    def asks(self):
        return [ask for ask, _ in self.seen]

    def play(self, through=None):
        """Go on from the last commit, as after a restart of everything. A failed job raises FedgeError."""
        self.runners, self._through, last = {}, through, None
        if self.commits:
            first, last = self.commits[0].checkpoint, self.commits[-1].checkpoint
            last = replace(last, blobs={"schema": first.blobs["schema"], **last.blobs})
            self.fleet.attendance = Attendance(json.loads(json.dumps(self.records)))
        try:
            self.reason = asyncio.run(super().play(last))
        except _Paused:
            self.reason = None
        return self

    def carry_out(self, script):
        """What `script()` returns, started again as often as a job's own would be."""
        running, replies = retrying(self.fleet.attendance, lambda _: script()), None
        try:
            while True:
                replies = self.exchange(running.send(replies))
        except StopIteration as end:
            return end.value

    def exchange(self, ask):
        return asyncio.run(self._ask(ask))

    def blobs(self, number=-1):
        return self.commits[number].checkpoint.blobs

    def weights(self, number=-1, blob="model"):
        return safetensors.numpy.load(self.blobs(number)[blob].read())

    def metric(self, name):
        return [record["metrics"].get(name) for record in self.records]

    def contents(self, number=-1):
        """All that a round commits. A virtual agent's update has no true digest, so this has the bytes."""
        return {name: blob.read() for name, blob in self.blobs(number).items()}, self.commits[number].checkpoint.memo

    def kept(self, agent):
        return safetensors.numpy.load(self.kept_file(agent).read_bytes())

    def kept_file(self, agent):
        """What the agent will go on from."""
        stamp = self.fleet.attendance.kept.get(agent)
        return stamp and self.fleet.state_of(agent).starting_point(stamp.round).path

    def call(self, agent, request, blobs, **more_outputs):
        """One request, outside any exchange. The coordinator's own worker is the agent ""."""
        kept = {"kept": Blob.from_file(path)} if (path := self.kept_file(agent)) else {}
        inputs = {name: io.BytesIO(blob.read()) for name, blob in {**kept, **blobs}.items()}
        outputs = {"result": io.BytesIO(), "kept": io.BytesIO(), **more_outputs}
        return self.runner_of(agent).run(request, inputs, outputs), Blob.of(outputs["result"].getvalue())

    def runner_of(self, agent):
        if agent not in self.runners:
            setup = Setup(str(self.folder), str(self.folder), agent, str(self.paths[agent]) if agent else None)
            self.runners[agent] = choose_runner(setup, lambda *_: None)
        return self.runners[agent]

    async def _ask(self, ask):
        self.exchanges[len(self.commits)] += 1
        assert self.exchanges[len(self.commits)] <= MOST_EXCHANGES, "the round never ends"
        if self._before:
            self._before(self, ask)
        replies = await super()._ask(ask)
        self.seen.append((ask, replies))
        return replies

    async def _work(self, request, blobs, paths):
        if self._fault:
            self._fault(request.agent, request)
        with ExitStack() as stack:
            inputs = {name: io.BytesIO(blob.read()) for name, blob in blobs.items()}
            outputs = {name: stack.enter_context(path.open("wb")) for name, path in paths.items()}
            try:
                report = self.runner_of(request.agent).run(request, inputs, outputs)
            except FedgeError as error:
                self.errors.append(error)
                raise
        if self._tamper and request.kind == "train":
            reply = Reply(request.agent, report.samples, report.metrics, 0, Blob.of(paths["result"].read_bytes()))
            paths["result"].write_bytes(self._tamper(reply, blobs.get("model")).read())
        return report, 0.0

    async def _compute(self, step, datasets):
        """The coordinator's datasets lie beside the run's folder."""
        options = {**step.options, "dataset": str(self.folder.parent / str(step.dataset))}
        weights = {"weights": self._weights} if self._weights and not step.round else {}
        more = {name: io.BytesIO() for name in step.more_outputs}
        report, result = self.call("", Request(step.kind, step.round, options), {**step.inputs, **weights}, **more)
        written = {name: Blob.of(file.getvalue()) for name, file in more.items() if file.getvalue()}
        return Computed(result, report.metrics, written)

    def _commit(self, commit):
        self.commits.append(commit)
        stored = super()._commit(commit)
        if commit.checkpoint.round == self._through:
            raise _Paused
        return stored
