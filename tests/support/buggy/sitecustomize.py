"""Gives an agent a bug on the path of every assignment."""

from fedge_agent import vetting


def check_may_start(*_):
    raise KeyError("Alice")


vetting.check_may_start = check_may_start
