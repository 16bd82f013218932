"""Scores a forest's ONNX file on a site's test rows."""

import numpy as np

from fedge import scores
from fedge.errors import FedgeError
from fedge.trees.params import BINARY, REGRESSION
from fedge.trees.runner import TreeRunner
from fedge.worker.runners import Predict
from fedge.worker_messages import Fault, Files, Report, Request, WorkFailed


class OnnxScorer(TreeRunner):
    def score(self, predict: Predict, request: Request, inputs: Files) -> Report:
        try:
            self._adopt_schema(inputs["schema"].read())
            rows = self._tables.rows(self._agent, "test")
        except FedgeError as error:
            raise WorkFailed(Fault.UNFIT, f"its test data cannot be read: {error}") from None
        if rows is None or not len(rows.targets):
            return Report()
        objective, margins = self._heading.objective, predict([rows.inputs], {})[0].T.astype(np.float64)
        if objective.name != REGRESSION:
            # The file gives probabilities, and float32 rounds the smallest to zero.
            margins = np.log(margins.clip(1e-30))
            margins = margins[1:] - margins[:1] if objective.name == BINARY else margins
        found = scores.metrics(objective.statistics(margins, rows.targets))
        metrics = {name: value for name, value in found.items() if value is not None}
        return Report(len(rows.targets), {"loss": objective.loss(margins, rows.targets), **metrics})
