"""FedBuff (Nguyen et al., 2022): agents never wait for each other, and a round is the next `buffer` updates."""

import json
from dataclasses import replace

import numpy as np
from pydantic import Field

from fedge.blob import Blob
from fedge.exchange.reply import Reply
from fedge.exchange.script import Ask, Script
from fedge.exchange.want import check_update
from fedge.exchange.who import Buffer, Sample
from fedge.methods.base import Outcome, Round
from fedge.methods.fedavg import FedAvg
from fedge.settings.job import JobSettings
from fedge.tensors.layout import Array, Slice
from fedge.tensors.model import Model
from fedge.tensors.reduce import weighted_mean
from fedge.tensors.vector import is_trained


class FedBuff(FedAvg):
    # Default: [agents] min.
    buffer: int | None = Field(None, ge=1)
    server_lr: float = Field(1, gt=0)
    # An update that is s rounds old counts (1 + s) ** -staleness_exponent. Work older than the limit starts again.
    staleness_exponent: float = Field(0.5, ge=0, le=10)
    max_staleness: int = Field(100, ge=0, le=10_000)

    is_asynchronous = True
    coarsest_step = 1.0

    @property
    def fewest_agents(self) -> int:
        return max(self.buffer or 1, super().fewest_agents)

    def check_job(self, job: JobSettings) -> None:
        if self.buffer and self.buffer < job.agents.min:
            raise ValueError(
                f"no round counts with fewer than [agents] min, {job.agents.min}; lower it, or raise buffer"
            )
        if job.agents.grace is not None:
            raise ValueError("fedbuff closes a round as soon as its buffer is full; remove [agents] grace")
        if job.model.keep == 1:
            raise ValueError("fedbuff's slower agents may still be fetching the round before; set [model] keep to 2")

    def run_round(self, this: Round) -> Script[Outcome]:
        # For each agent that is still at work, the round that it was asked in. That round's model is in the state.
        working: dict[str, int] = json.loads(this.state["working"].read()) if "working" in this.state else {}
        too_stale = sorted(agent for agent, asked in working.items() if this.number - asked > self.max_staleness)
        working = {agent: asked for agent, asked in working.items() if agent not in too_stale}
        starts = {asked: this.state[f"start.{asked}"] for asked in working.values()}
        works = {asked: this.training_at(asked, blob) for asked, blob in starts.items()}
        earlier = {agent: works[asked] for agent, asked in working.items()}
        usual = this.training.who
        assert isinstance(usual, Sample)

        def check(reply: Reply) -> Reply:
            start = starts.get(working.get(reply.agent, this.number), this.model.blob)
            return check_update(Model(this.model.layout, start), reply)

        who, want = Buffer(usual.quorum, usual.most, earlier=earlier), replace(this.training.want, check=check)
        updates = yield Ask(this.training.work, who, want)

        starts[this.number] = this.model.blob
        staleness = {update.agent: this.number - working.pop(update.agent, this.number) for update in updates}
        working = dict.fromkeys(updates.unfinished, this.number) | working
        weights = np.array(self.shares(updates)) * (1 + np.array([*staleness.values()])) ** -self.staleness_exponent
        ends, begins = [update.payload for update in updates], [starts[this.number - s] for s in staleness.values()]

        def stepped(piece: Slice) -> Array:
            # Buffers are statistics, not weights: adding a stale change could take a variance below zero.
            if not is_trained(piece):
                return weighted_mean(piece, this.model.blob, ends, list(weights / weights.sum()))
            total = piece.read(this.model.blob).astype(np.float64)
            for weight, end, begin in zip(weights, ends, begins, strict=True):
                total += self.server_lr * weight * (piece.read(end).astype(np.float64) - piece.read(begin))
            return total

        state = {f"start.{asked}": starts[asked] for asked in working.values()}
        state["working"] = Blob.of(json.dumps(working).encode())
        details = {"staleness": staleness, "too_stale": too_stale}
        return Outcome(this.model.rewrite(stepped, this.new_file()), updates, state, details=details)
