"""A job for people: at rest, and live."""

import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from fedge import text
from fedge_admin.curves import plot_job
from fedge_admin.output import cell, note, table

View = Mapping[str, Any]
SHOWN_ROUNDS = 10
# With fewer, the noise in each weight of the mean is over a twentieth of a whole update's clipped length.
_AGENTS_PER_NOISE = 20
# Left to --json and the report unless the job names one, so that a round fits on a line.
_FINER_METRICS = {"precision", "recall", "ks"}


def headline(job: View) -> str:
    return f"{job['name']} ({job['id']}) is {job['state']}: {text.one_line(job['reason'])}"


def describe(job: View, shown_rounds: int = SHOWN_ROUNDS) -> str:
    best = job["best"] and f"; the best is round {job['best']['round']} ({cell(job['best']['value'])})"
    lines = [headline(job), f"{job['round']} of {job['total_rounds']} rounds{best or ''}", f"hash {job['hash']}"]
    lines += _totals(job["summary"]) if job["rounds"] and "summary" in job and not is_secret(job) else []
    lines += privacy_line(job) + _drowned(job) + _resting(job)
    return "\n".join([*lines, *filter(None, [_rounds(job, shown_rounds), *_method(job)])])


def is_secret(job: View) -> bool:
    """Whether its rounds leave out who took part, and all that would tell."""
    return bool(job.get("privacy", {}).get("secret_sample"))


def privacy_line(job: View) -> list[str]:
    privacy = job.get("privacy", {})
    parts = ["secure aggregation"] if privacy.get("secure_aggregation") else []
    if "epsilon" in privacy:
        budget = f" of {privacy['budget']:g}" if privacy["budget"] else ""
        parts.append(f"epsilon {privacy['epsilon']:.3g}{budget} spent, at delta {privacy['delta']:g}")
        parts += [f"noise {privacy['noise']:.3g}"] if "noise" in privacy else []
        parts += [f"{privacy['epsilon_without_sampling']:.3g} if the samples became known"] if is_secret(job) else []
        parts += ["pooled facts are public"] if privacy["public_facts"] else []
    return [f"privacy: {'; '.join(parts)}"] if parts else []


def follow(views: Iterable[View]) -> View:
    """Show each state on stderr, redrawn in place on a terminal, and return the last."""
    return _redraw(views) if sys.stderr.isatty() else _append(views)


def _drowned(job: View) -> list[str]:
    """A fleet reports no metrics under differential privacy, so nothing else would say that it learnt nothing."""
    terms = job["rounds"][-1].get("privacy", {}) if job["rounds"] else {}
    if not terms or terms["cohort"] >= _AGENTS_PER_NOISE * terms["noise"]:
        return []
    agents = text.count(terms["cohort"], "agent")
    return [f"That much noise may drown what {agents} can teach: add agents, raise epsilon, or run fewer rounds."]


def _resting(job: View) -> list[str]:
    resting = job.get("resting", [])
    lines = [f"{each['agent']} is resting: {text.one_line(each['reason'])}" for each in resting[:SHOWN_ROUNDS]]
    return lines + ([f"{len(resting)} agents rest in all; see `fedge agent list`"] if resting[SHOWN_ROUNDS:] else [])


def _totals(summary: View) -> list[str]:
    parts = ", ".join(f"{name.replace('_', ' ')} {text.duration(value)}" for name, value in summary["time"].items())
    moved = f"{text.size(summary['bytes_up'])} up, {text.size(summary['bytes_down'])} down"
    return [f"{moved}; {text.duration(summary['seconds'])} in all: {parts}"]


def _method(job: View) -> list[str]:
    details = job["rounds"][-1].get("method", {}) if job["rounds"] else {}
    lines = (f"{name.replace('_', ' ')} in round {job['round']}: {_nested(value)}" for name, value in details.items())
    return [textwrap.shorten(line, 240) for line in lines]


def _nested(value: Any) -> str:
    return cell(["+".join(map(cell, v)) if isinstance(v, list) else v for v in value] if type(value) is list else value)


def _shown(job: View, record: View) -> dict[str, Any]:
    return {
        name: v for name, v in record["metrics"].items() if name not in _FINER_METRICS or name == job.get("metric")
    } | {name: value for name, value in record.get("privacy", {}).items() if name == "epsilon"}


def _rounds(job: View, most: int) -> str:
    records = job["rounds"][-most:]
    metrics = list(dict.fromkeys(name for record in records for name in _shown(job, record)))
    rows = [
        {
            **_shown(job, record),
            "round": record["round"],
            "agents": len(record["agents"]),
            "time": text.duration(record["seconds"]),
            "up": text.size(record["bytes_up"]),
            "down": text.size(record["bytes_down"]),
        }
        for record in records
    ]
    latest = {(each["agent"], each["reason"]): record["round"] for record in records for each in record["rejected"]}
    rejections = [_went_without(number, *rejection) for rejection, number in latest.items()][-SHOWN_ROUNDS:]
    columns = ["round", *metrics, "time"] if is_secret(job) else ["round", "agents", *metrics, "time", "up", "down"]
    return "\n".join([table(rows, columns), *rejections])


def _went_without(number: int, agent: str, reason: str) -> str:
    return f"round {number} went without {agent}: {text.one_line(reason)}"


def _append(views: Iterable[View]) -> View:
    shown, last_wait, said = 0, "", []
    for index, job in enumerate(views):
        for record in job["rounds"][shown:]:
            agents = "a secret sample" if is_secret(job) else text.count(len(record["agents"]), "agent")
            metrics = cell(_shown(job, record))
            number, seconds = f"{record['round']}/{job['total_rounds']}", text.duration(record["seconds"])
            note(f"round {number}: {agents}, {seconds}, {metrics}")
            for each in [each for each in record["rejected"] if each not in said][:SHOWN_ROUNDS]:
                note(_went_without(record["round"], each["agent"], each["reason"]))
            said = record["rejected"]
        shown = len(job["rounds"])
        # The first round may be minutes away.
        is_first_word = index == 0 and job["state"] == "running"
        if is_first_word or (job["state"] in ("waiting", "paused") and job["reason"] != last_wait):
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
            rounds = Text(text.printable(f"\n{plot_job(job)}\n\n{_rounds(job, SHOWN_ROUNDS)}"), no_wrap=True)
            live.update(Group(Text(text.printable(headline(job)), style="bold"), bar, rounds))
    if curves := plot_job(job):
        note(curves + "\n")
    return job
