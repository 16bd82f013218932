"""What an agent wrote cannot start a line of what people read."""

import logging
import sys

from hypothesis import given
from hypothesis import strategies as st

from fedge.daemon import logs
from fedge.text import printable
from fedge_admin import job_view, model_view
from fedge_admin.output import fields, table

FORGED = "FORGED"
BREAKS = ["\n", "\r", "\r\n", "\v", "\f", "\x1c", "\x85", "\u2028", "\u2029", "\x1b[1E", "\t" * 20, " " * 200, "\udc80"]
forgeries = st.lists(st.sampled_from(BREAKS), min_size=1).map(lambda breaks: f"oops{''.join(breaks)}{FORGED}")


def check(shown, said):
    shown = printable(shown)
    lines = [line for line in shown.encode().decode().splitlines() if FORGED in line]
    assert len(lines) >= said and all(line.lower().count("oops") == line.count(FORGED) for line in lines)
    assert "\x1b" not in shown and "\t" not in shown and f"{' ' * 100}{FORGED}" not in shown


@given(forgeries)
def test_views_of_jobs_models_and_agents(words):
    left_out = [{"agent": "b", "reason": words}]
    record = {"round": 1, "metrics": {words: 1.0}, "agents": ["a"], "rejected": left_out, "method": {"of": {words: 1}}}
    record |= {"seconds": 1, "bytes_up": 0, "bytes_down": 0}
    job = {"name": "j", "id": "0", "state": "failed", "reason": words, "best": None, "hash": "0", "resting": left_out}
    check(job_view.describe(job | {"round": 1, "total_rounds": 1, "rounds": [record]}), 5)
    version = {"state": "rolled_back", "reason": words, "troubles": [{"name": "b", "state": "failed", "reason": words}]}
    check(model_view.summary({"name": "m", "versions": [version]}, 1), 2)
    agent = {"sits_out": words, "labels": {words: words}, "datasets": [words]}
    check(fields(agent), 3), check(table([agent], agent), 1)


def test_a_daemons_log_marks_the_further_lines_of_messages_and_exceptions(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging, "raiseExceptions", True)
    logs.start_logging("coordinator")
    for each in BREAKS:
        try:
            raise ValueError(f"oops{each}{FORGED}")
        except ValueError:
            logging.getLogger("fedge_coordinator").exception("%s", sys.exception())
    lines = capsys.readouterr().err.splitlines()
    assert sum(not line.startswith("  | ") for line in lines) == len(BREAKS)
