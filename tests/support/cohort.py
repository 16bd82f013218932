"""Real guards with real certificates, on the driver, so that any of them can drop out at any step."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from fedge.blob import Blob
from fedge.exchange.norm_limit import NormLimit
from fedge.exchange.reply import Reply
from fedge.exchange.script import Ask
from fedge.exchange.want import WeightedMean
from fedge.exchange.who import Sample
from fedge.exchange.work import MASKING, TRAIN, Work
from fedge.link import keys
from fedge.link.identity import Identity
from fedge.privacy.guard import Guard
from fedge.tensors.layout import DTYPES, Layout, TensorSpec
from fedge.tensors.model import Model
from fedge.worker_messages import Report
from fedge_coordinator.rounds.privacy.secure_aggregation import SecureAggregation
from fedge_coordinator.trust.authority import Authority
from support.driver import Driver, job_with

AUTHORITY = Authority.create()
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@cache
def identity(name, role="agent", authority=AUTHORITY):
    key = keys.new_key()
    certificate = authority.certify_member(name, role, "00", 0, keys.load_key(key).public_key(), 3600)
    return Identity([], authority.roots, certificate, key, keys.subject_of(certificate))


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


def training(start, recent=(), by_samples=True):
    model = Model.of(packed(start))
    want = WeightedMean.of(model, by_samples, NormLimit(1000, recent))
    return Ask(Work(TRAIN, 1, {"model": model.blob}), Sample(1), want)


def asking(kind, want):
    return Ask(Work(kind, 1), Sample(1), want)


def update(arrays, samples=1, **metrics):
    return Reply("", samples, metrics, 0.5, packed(arrays))


class _Returning:
    def __init__(self, results, agent):
        self._results, self._agent = results, agent

    def run(self, request, inputs, outputs):
        result = self._results[self._agent]
        outputs["result"].write(result.payload.read())
        return Report(result.samples, dict(result.metrics))


class Cohort(Driver):
    """`results` is what each agent's worker returns. `silent(agent, number)` says who misses the nth masking step."""

    def __init__(self, folder, results, silent=lambda agent, number: False, job=None):
        job = job or job_with(privacy={"secure_aggregation": True})

        def outage(agent, work):
            is_silent = work.kind == MASKING and silent(agent, sum(ask.work.kind == MASKING for ask in self.asks))
            return is_silent * (job.agents.patience + 0.001)

        super().__init__(folder, job, dict.fromkeys(results), outage=outage)
        self.results, self.runners = results, {agent: _Returning(results, agent) for agent in results}
        self.guards = {agent: Guard(job.privacy, agent, partial(identity, agent)) for agent in results}
        self.fleet.guard_of = self.guards.get

    def steps(self):
        return [ask.work.options.get("step", ask.work.kind) for ask in self.asks]

    def summed(self, ask):
        ask = ask if ask.want.is_optional else replace(ask, who=Sample(self.job.quorum()))
        return self.carry_out(partial(SecureAggregation(self.job.privacy.min_cohort, self.new_file).exchange, ask))
