"""A promoted model for people: at rest, and while it rolls out."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fedge import text
from fedge.errors import FedgeError
from fedge.link.obstacles import Unreachable
from fedge_admin.output import cell, note, table

if TYPE_CHECKING:
    from fedge_admin.client import Client

View = Mapping[str, Any]
_SHOWN_DEVICES = 50
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.2, 2.0


def versions_table(versions: Sequence[View], columns: Iterable[str] = ()) -> str:
    def row(version: View) -> View:
        metrics, metric = version["metrics"], version["terms"]["metric"]
        shown = {metric: metrics[metric]} if metric in metrics else dict(list(metrics.items())[:2])
        short = {"hash": version["hash"][:12], "size": text.size(version["bytes"]), "devices": version["running_on"]}
        return {**version, **short, "metrics": shown}

    usual = ["version", "state", "devices", "job", "round", "hash", "size", "metrics"]
    return table(list(map(row, versions)), [*columns, *usual])


def describe(model: View) -> str:
    newest = model["versions"][-1]
    # Those in trouble come first, since only so many are shown.
    devices = sorted(model["devices"], key=lambda device: device["state"] == "running")
    rows = list(map(_device_row, devices[:_SHOWN_DEVICES]))
    more = f"\n{len(devices) - len(rows)} more are in --json." if len(devices) > len(rows) else ""
    columns = ["device", "runs", "state", "score", "latency", *["canary"] * any(row["canary"] for row in rows), "note"]
    parts = [headline(model, newest["version"]), versions_table(model["versions"]), table(rows, columns) + more]
    return "\n\n".join(filter(None, parts))


def headline(model: View, number: int) -> str:
    version = model["versions"][number - 1]
    phrases = {"canary": "is with its canaries", "rolled_back": "was rolled back"}
    state = phrases.get(version["state"], f"is {version['state']}")
    line = f"{model['name']} version {number} {state}: {text.one_line(version['reason'])}"
    return f"{line}\n{progress(version)}" if version["state"] == "live" else line


def progress(version: View) -> str:
    counts = ", ".join(f"{number} {state}" for state, number in version["progress"].items() if number)
    return f"Its devices: {counts}." if counts else "It selects no device yet."


def summary(model: View, number: int) -> str:
    troubles = model["versions"][number - 1]["troubles"]
    lines = (text.one_line(f"{each['name']}: {each['state']}: {each['reason']}") for each in troubles)
    return "\n".join([headline(model, number), *lines])


def has_succeeded(version: View) -> bool:
    return version["state"] == "live" and version["progress"]["running"] > 0 and not version["progress"]["failed"]


def follow(client: "Client", model: View, number: int) -> View:
    """Show the rollout on stderr until it has gone as far as it can for now, and return how it stands."""
    states = _watch(client, model, number)
    for model in _redraw(states, number) if sys.stderr.isatty() else _append(states, number):  # noqa: B007
        pass
    return model


def _is_over(model: View, number: int) -> bool:
    """Devices that are offline or wait for their owner catch up later. They are waited for only if all of them are."""
    state, counts = (model["versions"][number - 1][key] for key in ("state", "progress"))
    if state != "live":
        return bool(state != "canary")
    may_yet_start = counts["waiting"] or counts["offline"]
    return not counts["updating"] and bool(counts["running"] or counts["failed"] or not may_yet_start)


def _watch(client: "Client", model: View, number: int) -> Iterator[View]:
    """A restart of the coordinator is sat out."""
    pause, was_lost = _FIRST_PAUSE_SECONDS, False
    yield model
    while not _is_over(model, number):
        time.sleep(pause)
        pause = min(1.05 * pause, _LONGEST_PAUSE_SECONDS)
        try:
            model, was_lost = {**model, **client.call("ShowModel", name=model["name"], brief=True)}, False
        except Unreachable as error:
            if not was_lost:
                note(f"{error} Trying again.")
            was_lost = True
        if len(model["versions"]) < number:
            raise FedgeError(f"the coordinator no longer knows version {number}; was it restored from a backup?")
        yield model


def _append(states: Iterable[View], number: int) -> Iterator[View]:
    shown: list[str] = []
    for model in states:
        lines = [] if _is_over(model, number) else summary(model, number).splitlines()
        for line in (line for line in lines if line not in shown):
            note(line)
        shown = lines
        yield model


def _redraw(states: Iterable[View], number: int) -> Iterator[View]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    with Live(console=Console(stderr=True), transient=True, redirect_stdout=False) as live:
        for model in states:
            state, counts = (model["versions"][number - 1][key] for key in ("state", "progress"))
            total, is_canary = max(sum(counts.values()) - counts["skipped"], 1), state == "canary"
            bar = ProgressBar(total=total, completed=counts["running"], width=60, pulse=is_canary)
            live.update(Group(bar, Text("\n" + text.printable(summary(model, number)))))
            yield model


def _device_row(device: View) -> View:
    canary = device["canary"]
    compared = canary and canary["score"] is not None and f"{cell(canary['current_score'])} to {cell(canary['score'])}"
    return {
        **device,
        "device": device["name"],
        "runs": device["version"] and f"{device['version']}{' int8' * device['int8']}",
        "latency": device["seconds"] and f"{device['seconds'] * 1000:.3g} ms",
        "canary": canary and (compared or canary["state"]),
        "note": device["reason"],
    }
