"""Gives an agent a bug on the path of every assignment, and of every promoted model."""

from fedge_agent import vetting
from fedge_agent.models.trial import Trial


def fail(*_):
    raise KeyError("Alice")


vetting.check_may_start = Trial.run = fail
