"""A job for people: at rest, and live."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedge import text
from fedge_admin.output import cell, note, table

View = Mapping[str, Any]
_SHOWN_ROUNDS = 10


def headline(job: View) -> str:
    return f"{job['name']} ({job['id']}) is {job['state']}: {job['reason']}"


def describe(job: View, shown_rounds: int = _SHOWN_ROUNDS) -> str:
    best = job["best"] and f"; the best is round {job['best']['round']} ({cell(job['best']['value'])})"
    lines = [headline(job), f"{job['round']} of {job['total_rounds']} rounds{best or ''}", f"hash {job['hash']}"]
    return "\n".join([*lines, *filter(None, [_rounds(job["rounds"][-shown_rounds:])])])


def follow(views: Iterable[View]) -> View:
    """Show each state on stderr, redrawn in place on a terminal, and return the last."""
    return _redraw(views) if sys.stderr.isatty() else _append(views)


def _rounds(records: Sequence[View]) -> str:
    metrics = list(dict.fromkeys(name for record in records for name in record["metrics"]))
    rows = [
        {
            **record["metrics"],
            "round": record["round"],
            "agents": len(record["agents"]),
            "time": text.duration(record["seconds"]),
            "up": text.size(record["bytes_up"]),
            "down": text.size(record["bytes_down"]),
        }
        for record in records
    ]
    rejections = [line for record in records for line in _rejections(record)][-_SHOWN_ROUNDS:]
    return "\n".join([table(rows, ["round", "agents", *metrics, "time", "up", "down"]), *rejections])


def _rejections(record: View) -> list[str]:
    return [f"round {record['round']} went without {each['agent']}: {each['reason']}" for each in record["rejected"]]


def _append(views: Iterable[View]) -> View:
    shown, last_wait = 0, ""
    for job in views:
        for record in job["rounds"][shown:]:
            agents, metrics = text.count(len(record["agents"]), "agent"), cell(record["metrics"])
            number, seconds = f"{record['round']}/{job['total_rounds']}", text.duration(record["seconds"])
            note(f"round {number}: {agents}, {seconds}, {metrics}")
            for line in _rejections(record)[:_SHOWN_ROUNDS]:
                note(line)
        shown = len(job["rounds"])
        if job["state"] in ("waiting", "paused") and job["reason"] != last_wait:
            note(headline(job))
            last_wait = job["reason"]
    return job


def _redraw(views: Iterable[View]) -> View:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    with Live(console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
        for job in views:
            bar = ProgressBar(total=job["total_rounds"], completed=job["round"], width=60)
            rounds = Text("\n" + text.printable(_rounds(job["rounds"][-_SHOWN_ROUNDS:])))
            live.update(Group(Text(text.printable(headline(job)), style="bold"), bar, rounds))
    return job
