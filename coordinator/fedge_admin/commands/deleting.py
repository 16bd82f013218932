"""`fedge job delete` and `fedge model delete`."""

import re
from typing import Annotated, Any

import typer

from fedge.command import AsJson
from fedge.errors import BadInput
from fedge.text import count, listing, parse_duration, size
from fedge_admin.commands.remote import Yes, confirm_deletion, connect
from fedge_admin.output import emit, table
from fedge_admin.profile import ProfileOption


def delete_jobs(
    jobs: Annotated[
        list[str] | None, typer.Argument(metavar="JOB...", help="An id, or a name for its newest run.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="DURATION", help="All jobs that ended longer ago than this, such as 30d.")
    ] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Delete ended jobs with their rounds and logs, here and on the devices. Promoted versions stay."""
    seconds, client = None if older_than is None else parse_age(older_than), connect()
    chosen = client.call("DeleteJobs", jobs=jobs, older_than_seconds=seconds, dry_run=True)["deleted"]
    if chosen and not yes:
        rows = [job | {"size": size(job["bytes"])} for job in chosen]
        listed = table(rows, ["id", "name", "state", "submitted", "size"])
        confirm_deletion(f"{listed}\nTheir rounds and logs go, and so does what the devices kept, private tensors too.")
    # By their ids, so that what goes is what was shown.
    done = client.call("DeleteJobs", jobs=[job["id"] for job in chosen]) if chosen else {"deleted": []}
    emit(done, as_json, _deleted_jobs)


def delete_model(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A promoted model.")],
    yes: Yes = False,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Delete every version of a promoted model, here and on the devices. Its jobs stay."""
    client = connect()
    if not yes:
        versions = client.call("ShowModel", name=name, brief=True)["versions"]
        devices = count(sum(version["running_on"] for version in versions), "device")
        confirm_deletion(f"{name} has {count(len(versions), 'version')}. The {devices} running it will remove it.")
    done = client.call("DeleteModel", name=name)
    emit(done, as_json, lambda _: f"Deleted {name}. Each device removes it now, or when it next connects.")


def parse_age(text: str) -> float:
    """Elsewhere 30 means seconds and 1m a minute. Whoever meant days or a month would lose nearly everything."""
    if re.fullmatch(r"\s*[\d.]*[1-9][\d.]*\s*m?\s*", text, re.IGNORECASE):
        raise BadInput(f"--older-than {text} could mean several things; write it like 30d, 12h, 15min or 90s")
    return parse_duration(text)


def _deleted_jobs(done: dict[str, Any]) -> str:
    if not (jobs := done["deleted"]):
        return "There was no such job to delete."
    names, freed = listing((f"{job['name']} ({job['id']})" for job in jobs), 5), sum(job["bytes"] for job in jobs)
    lines = [f"Deleted {names}, with {size(freed)} of models. Each device follows now, or when it next connects."]
    others = {job["name"]: job["other_runs"] for job in jobs if job["other_runs"]}
    return "\n".join(lines + [f"{name} still has {count(runs, 'other run')}." for name, runs in others.items()])
