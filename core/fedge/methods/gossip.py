"""Gossip, as in distFedPAQ: every agent trains a model of its own, and small groups take their mean.

Devices cannot dial each other, so the coordinator draws the groups, averages them and holds each node's model.
"""

import json
import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, field_validator

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.reply import Reply
from fedge.exchange.script import Ask, Script
from fedge.exchange.want import check_update
from fedge.exchange.who import Sample
from fedge.methods import topology as topologies
from fedge.methods.base import Outcome, Round
from fedge.methods.fedavg import FedAvg
from fedge.seeds import derive_seed
from fedge.settings.job import JobSettings
from fedge.tensors.model import Model

_NODE = "node."


class Gossip(FedAvg):
    topology: str = "ring"
    k: int = Field(2, ge=2)
    groups: int = Field(1, ge=1)
    # What a topology file holds, filled in at submit. Without a header it has no names.
    matrix: list[list[Annotated[float, Field(ge=0)]]] = []
    names: list[str] = []

    # With no model in common there is no residual on the coordinator, by which to tell that errors are growing.
    coarsest_step = 0.25

    @field_validator("topology")
    @classmethod
    def _is_known(cls, topology: str) -> str:
        if topology.lower().endswith(".csv"):
            return topology.removeprefix("./")
        if topology.lower() not in ("ring", "complete"):
            raise ValueError(f"should be ring, complete or a .csv file in the job's folder, not {topology!r}")
        return topology.lower()

    @property
    def fewest_agents(self) -> int:
        return self.k

    @property
    def files(self) -> list[str]:
        return [] if self.topology in ("ring", "complete") else [self.topology]

    def with_files(self, files: Mapping[str, bytes]) -> Self:
        if not self.files:
            return self
        names, matrix = topologies.read_csv(files.get(self.topology, b""), self.topology, self.k - 1)
        return self.model_copy(update={"names": names, "matrix": matrix})

    def check_job(self, job: JobSettings) -> None:
        if job.agents.per_round:
            raise ValueError("in gossip every agent trains in every round; remove [agents] per_round")
        if self.topology == "ring" and self.k > 3:
            raise ValueError("a node on a ring has two peers, so k is 2 or 3; for more, use topology = 'complete'")
        if self.max_share < 1:
            raise ValueError("gossip takes no max_share; use weighting = 'equal'")
        if (self.matrix or self.names) and not self.files:
            raise ValueError("matrix and names come from a file; set topology = 'FILE.csv'")

    def models_written(self, cohort: int) -> int:
        return 1 + min(self.groups, cohort // self.k)

    def run_round(self, this: Round) -> Script[Outcome]:
        ledger = json.loads(this.state["ledger"].read()) if "ledger" in this.state else {}
        roster, contacts = ledger.get("roster", self.names), Counter(ledger.get("contacts", {}))
        updates = yield self._training(this, roster)
        trained = {update.agent: update for update in updates}
        present = topologies.in_order(trained)
        if self.matrix and not roster and len(roster := present) > len(self.matrix):
            raise FedgeError(f"{self.topology} has {len(self.matrix)} rows for {len(roster)} agents; name them in it")
        row = topologies.from_matrix(self.matrix, roster) if self.matrix else topologies.SHAPES[self.topology](present)
        chance = random.Random(derive_seed(this.seed, "gossip", this.number))
        groups, models = topologies.draw(row, present, self.k, self.groups, chance), dict(trained)
        for group in groups:
            mixed = self._mean(this, [trained[agent] for agent in group]).blob
            models |= {agent: replace(trained[agent], payload=mixed) for agent in group}
            contacts.update(group)
        nodes = list(models.values())
        mean = self._mean(this, nodes)
        spread = math.fsum(s * mean.distance_to(n.payload) ** 2 for s, n in zip(self.shares(nodes), nodes, strict=True))
        state = {
            **this.state,
            **{_NODE + node.agent: node.payload for node in nodes},
            "ledger": Blob.of(json.dumps({"roster": roster, "contacts": contacts}).encode()),
        }
        details = {"groups": groups, "contacts": {agent: contacts[agent] for agent in present}}
        return Outcome(mean, updates, state, {"distance": math.sqrt(spread)}, details)

    def _training(self, this: Round, roster: Sequence[str]) -> Ask:
        def own(agent: str) -> Blob:
            # A newcomer starts from the mean.
            return this.state.get(_NODE + agent, this.model.blob)

        usual = this.training
        work = replace(
            usual.work,
            inputs={name: blob for name, blob in usual.work.inputs.items() if name != "model"},
            # Ties the exchange to this history, so that no agent hands in work from before a restore.
            options={**usual.work.options, "mean": this.model.blob.digest},
            inputs_for=lambda agent: {"model": own(agent)},
        )
        want = replace(usual.want, check=lambda reply: check_update(Model(this.model.layout, own(reply.agent)), reply))
        # `fedge check` trains one agent, which is in no topology.
        if not self.matrix or usual.who.quorum == 1:
            return Ask(work, usual.who, want)
        # Rows with no names are dealt out once, when there is an agent for each.
        return Ask(
            work, Sample(usual.who.quorum, among=frozenset(roster)) if roster else Sample(len(self.matrix)), want
        )

    def _mean(self, this: Round, nodes: list[Reply]) -> Model:
        return this.model.rewrite(self.reducer(this, nodes), this.new_file())
