"""The kinds of model, and the code that serves each in a worker. Daemons read this, so it imports none of it."""

from typing import NamedTuple

NETWORKS, TREES = "networks", "trees"


class RunnerEntry(NamedTuple):
    # Each is a module:Class: what serves a worker's requests, and what scores an ONNX file on a device.
    location: str
    scorer: str


NETWORK_RUNNER = RunnerEntry("fedge.pytorch.runner:TaskRunner", "fedge.pytorch.onnx_scoring:OnnxScorer")
TREE_RUNNER = RunnerEntry("fedge.trees.runner:TreeRunner", "fedge.trees.onnx_scoring:OnnxScorer")
