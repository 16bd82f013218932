"""Histogram gradient boosting (Chen and Guestrin, 2016). Both of its halves are in `fedge.trees`."""

from dataclasses import replace

from fedge.exchange.script import Ask, Script
from fedge.methods.base import Method, Outcome, Round
from fedge.settings.job import JobSettings
from fedge.settings.runners import TREES
from fedge.trees.params import Parameters

_FOR_NETWORKS = {"model": {"private", "fresh"}, "agents": {"max_norm_ratio"}}


class Trees(Parameters, Method):
    kind_of_model = TREES
    formats = (*Method.formats, "xgboost")
    # Histograms are always packed, and never rounded.
    coarsest_step = 0

    @property
    def needs_single_replies(self) -> None:
        return None

    def check_job(self, job: JobSettings) -> None:
        unused = [f"[train] {key}" for key in sorted(job.train.model_fields_set)]
        unused += [f"[params] {key}" for key in ("model", "hidden", "dropout") if key in job.params]
        for table, keys in _FOR_NETWORKS.items():
            unused += [f"[{table}] {key}" for key in sorted(keys & getattr(job, table).model_fields_set)]
        if job.transfer.compression not in ("none", "auto"):
            unused.append(f"[transfer] compression = {job.transfer.compression!r}")
        if unused:
            raise ValueError(f"trees have no use for {', '.join(unused)}; remove that. Their own keys go in [method]")
        self.table_params(job.params)

    def run_round(self, this: Round) -> Script[Outcome]:
        from fedge.trees.boosting import boost

        return boost(self, this)

    def evaluation(self, ask: Ask, outcome: Outcome) -> Ask:
        from fedge.trees.boosting import about_forest
        from fedge.trees.forest import Forest

        return replace(ask, work=about_forest(ask.work, Forest.read(outcome.model.blob.read()), outcome.state))
