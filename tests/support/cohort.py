"""Real guards with real certificates, driven in this process, so that any of them can drop out at any step."""

import itertools
from functools import cache

import numpy as np
import tomli_w

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.job import parse_job
from fedge.link import keys
from fedge.link.identity import Identity
from fedge.methods.exchange import Ask, Replies, Reply
from fedge.privacy import MASKING
from fedge.privacy.guard import Guard
from fedge.tensors.layout import DTYPES, Layout, TensorSpec
from fedge.worker_messages import Request
from fedge_coordinator.rounds.privacy.secure_aggregation import SecureAggregation
from fedge_coordinator.trust.authority import Authority

AUTHORITY = Authority.create()
_numbers = itertools.count()
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@cache
def identity(name, role="agent", authority=AUTHORITY):
    key = keys.new_key()
    certificate = authority.certify_member(name, role, "00", 0, keys.load_key(key).public_key(), 3600)
    return Identity([], authority.roots, certificate, key, keys.subject_of(certificate))


def job_with(**tables):
    return parse_job(tomli_w.dumps({"name": "j", "task": "t:T", "dataset": "d", "rounds": 3} | tables).encode())


def packed(arrays):
    """Tensors whose names start with "buffer" are buffers."""
    specs = [TensorSpec(n, _DTYPE_NAMES[a.dtype], a.shape, n.startswith("buffer")) for n, a in arrays.items()]
    layout = Layout(specs)
    return Blob.of(layout.header + b"".join(arrays[tensor.name].tobytes() for tensor in layout.tensors))


def unpacked(blob):
    layout = Layout.read(blob)
    return {
        tensor.name: np.frombuffer(blob.read(offset, tensor.nbytes), DTYPES[tensor.dtype]).reshape(tensor.shape)
        for tensor, offset in zip(layout.tensors, layout.offsets, strict=True)
    }


def training(start, **fields):
    return Ask("train", 1, {"model": packed(start)}, **fields)


def update(arrays, samples=1, **metrics):
    return Reply("", samples, metrics, 0.5, packed(arrays))


class Cohort:
    """`results` is what each agent's worker returns. `silent(agent, number)` says who misses the nth masking step."""

    def __init__(self, folder, results, silent=lambda agent, number: False, job=None):
        self.job = job or job_with(privacy={"secure_aggregation": True})
        self.results, self._silent, self._folder = results, silent, folder
        self.guards = {agent: Guard(self.job.privacy, agent, lambda agent=agent: identity(agent)) for agent in results}
        # Each Ask with its replies: all that the coordinator ever sees.
        self.seen = []

    def new_file(self):
        return self._folder / f"file-{next(_numbers)}"

    def steps(self):
        return [ask.options.get("step", ask.kind) for ask, _ in self.seen]

    def summed(self, ask):
        return self.play(SecureAggregation(self.job, self.new_file).exchange(ask))

    def play(self, script):
        replies = None
        while len(self.seen) < 200:
            try:
                ask = script.send(replies)
            except StopIteration as end:
                return end.value
            replies, faults = Replies(), {}
            for agent in ask.draw(sorted(self.results)) if ask.draw else sorted(ask.only or self.results):
                try:
                    replies += self._replies(agent, ask)
                except FedgeError as error:
                    faults[agent] = str(error)
            if faults and not ask.is_once:
                raise FedgeError(str(faults))
            replies.faults = faults
            self.seen.append((ask, replies))
        raise AssertionError("it never ends")

    def _replies(self, agent, ask):
        guard = self.guards[agent]
        if ask.kind != MASKING:
            request = Request(ask.kind, ask.round, dict(ask.options))
            reply = guard.release(request, ask.inputs.get("model"), self.results[agent], self.new_file())
            return [ask.check(Reply(agent, reply.samples, reply.metrics, reply.seconds, reply.payload))]
        if self._silent(agent, sum(each.kind == MASKING for each, _ in self.seen)):
            return []
        answer = guard.answer(ask.options, ask.inputs_of(agent).get("letter"), self.new_file())
        assert answer.size <= ask.max_reply_bytes
        return [ask.check(Reply(agent, 0, {}, 0, answer))]
