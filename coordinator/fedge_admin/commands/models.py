"""`fedge model`."""

import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedge.command import AsJson, new_app, parse_pairs
from fedge.errors import BadInput
from fedge.text import listing, parse_duration
from fedge_admin import model_view
from fedge_admin.commands.deleting import delete_model
from fedge_admin.commands.export import export
from fedge_admin.commands.remote import JobName, connect
from fedge_admin.output import emit, note, table
from fedge_admin.profile import ProfileOption

if TYPE_CHECKING:
    from fedge_admin.client import Client

ModelName = Annotated[str, typer.Argument(metavar="NAME", help="By default, a model has its job's name.")]
Wait = Annotated[bool, typer.Option("--wait", help="Watch it, and exit 1 unless the devices come to run it.")]

app = new_app("Export trained models, and put them on the devices.")


@app.command("list")
def list_models(as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Each job's latest and best round, and the versions that were promoted."""

    def as_tables(jobs: list[dict[str, Any]]) -> str:
        trained = table(
            [job for job in jobs if job["kept_rounds"]],
            ["name", "job", "round", "best", "metrics"],
            "" if jobs else "No models yet.",
        )
        versions = sorted((v for job in jobs for v in job["versions"]), key=lambda v: (v["name"], v["version"]))
        return "\n\n".join(filter(None, [trained, model_view.versions_table(versions, ["name"])]))

    emit(connect().call("ListModels"), as_json, as_tables)


@app.command()
def show(name: ModelName, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """A promoted model's versions, and which of them each device runs."""
    emit(connect().call("ShowModel", name=name), as_json, model_view.describe)


app.command()(export)


@app.command()
def promote(
    job: JobName,
    which_round: Annotated[
        str, typer.Option("--round", metavar="N|best|last", help="Default: best if the job names a metric, else last.")
    ] = "",
    name: Annotated[str, typer.Option(help="The model's name on the devices. Default: the job's.")] = "",
    select: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Only devices with this label. Default: those that the job selects."),
    ] = None,
    canary: Annotated[
        str | None,
        typer.Option(metavar="10%", help="This share of the devices compares it with the current one first."),
    ] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Each device quantises it, and keeps that if it gains.")] = False,
    metric: Annotated[str | None, typer.Option(help="What devices score it by, or none. Default: the job's.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="What a canary or int8 may lose. Default: 0.01, a point or 1% of an error.")
    ] = None,
    max_slowdown: Annotated[
        float | None, typer.Option(help="How many times as long canaries may find a prediction. Default: 1.5.")
    ] = None,
    deadline: Annotated[str | None, typer.Option(help="How long canaries have to answer. Default: 24h.")] = None,
    wait: Wait = False,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Make a job's model the one that the devices run. Each checks it before it switches."""
    if canary is None and (deadline or max_slowdown is not None or (tolerance is not None and not int8)):
        raise BadInput("--tolerance, --max-slowdown and --deadline are a canary's rules; add --canary 10%")
    terms = {
        "select": _selection(select) if select else None,
        "canary": None if canary is None else parse_share(canary),
        "deadline": None if deadline is None else parse_duration(deadline),
        "int8": int8,
        "metric": metric,
        "tolerance": tolerance,
        "max_slowdown": max_slowdown,
    }
    given, client = json.dumps({key: value for key, value in terms.items() if value is not None}), connect()
    model = client.call("PromoteModel", job=job, round=which_round.lower(), name=name, terms=given)
    version = model["versions"][model["version"] - 1]
    promoted = (
        f"Promoted round {version['round']} of job {version['job']} as {model['name']} version {model['version']}."
    )
    if wait:
        note(f"{promoted} Ctrl-C stops the watching, not the rollout.")
        _watch_to_the_end(client, model, model["version"], as_json)
    state = model_view.headline(model, model["version"]).splitlines()[-1]
    emit(model, as_json, lambda _: f"{promoted}\n{state}\nFollow it: fedge model show {model['name']}")


@app.command()
def rollback(
    name: ModelName,
    to: Annotated[
        int | None, typer.Option(metavar="VERSION", min=1, max=2**31, help="Default: the one before the newest.")
    ] = None,
    wait: Wait = False,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Have the devices return to the version before, which they still have. During a canary, end that."""
    client = connect()
    model = client.call("RollBackModel", name=name, to=to)
    gone = f"Rolled back version {listing(map(str, model['rolled_back']), 9)}. " if model["rolled_back"] else ""
    done = gone + (f"Version {model['live']} of {name} is live." if model["live"] else f"{name} has no live version.")
    if wait and model["live"]:
        note(done)
        _watch_to_the_end(client, model, model["live"], as_json)
    emit(model, as_json, lambda _: done)


app.command("delete")(delete_model)


def parse_share(text: str) -> float:
    """A bare 1 could be one device, 1% or all of them, so it is refused."""
    if match := re.fullmatch(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(%?)\s*", text):
        share = float(match[1]) / (100 if match[2] else 1)
        if 0 < share < 1 or (share == 1 and match[2]):
            return share
    raise BadInput(f"--canary takes a share of the devices above 0% and up to 100%, such as 10%, not {text!r}")


def _selection(pairs: list[str]) -> dict[str, list[str]]:
    """A key that is given several times admits any of its values."""
    chosen: dict[str, list[str]] = {}
    for pair in pairs:
        for key, value in parse_pairs([pair], "--select", "KEY=VALUE").items():
            chosen.setdefault(key, []).append(value)
    return chosen


def _watch_to_the_end(client: "Client", model: model_view.View, number: int, as_json: bool) -> None:
    model = model_view.follow(client, model, number)
    emit(model, as_json, lambda model: model_view.summary(model, number))
    raise typer.Exit(0 if model_view.has_succeeded(model["versions"][number - 1]) else 1)
