"""`fedge job`."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from fedge.command import AsJson, new_app
from fedge.text import check_name, count, listing
from fedge_admin import job_view
from fedge_admin.commands.deleting import delete_jobs
from fedge_admin.commands.local import JobFolder
from fedge_admin.commands.remote import JobName, connect
from fedge_admin.output import emit, note, table
from fedge_admin.profile import ProfileOption

app = new_app("Submit jobs, and follow and steer them.")


@app.command()
def submit(
    folder: JobFolder,
    wait: Annotated[bool, typer.Option("--wait", help="Watch it, and exit 1 unless it completes.")] = False,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Check a job's folder and send it to the coordinator."""
    from fedge_admin.job_files import read_job

    files, client = read_job(folder), connect()
    if left := files.left_behind:
        note(f"{count(len(left), 'file')} not sent, as `include` in job.toml does not list them: {listing(left)}")
    if files.job.privacy.secure_aggregation and files.job.privacy.min_cohort > files.job.agents.min:
        note(f"A secure sum needs {files.job.privacy.min_cohort} agents, so rounds will wait for that many.")
    job = client.submit(files.bundle, files.weights)
    if wait:
        note(f"Submitted {job['name']} as {job['id']}. Ctrl-C stops the watching, not the job.")
        _watch_to_the_end(client.watch(job["id"]), as_json)
    emit(job, as_json, lambda job: f"Submitted {job['name']} as {job['id']}. Follow it: fedge job watch {job['id']}")


@app.command("list")
def list_jobs(as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Every job, oldest first."""

    def as_table(jobs: list[dict[str, Any]]) -> str:
        rows = [{**job, "round": f"{job['round']}/{job['total_rounds']}"} for job in jobs]
        return table(rows, ["id", "name", "state", "round", "submitted", "reason"], "No jobs yet: fedge job submit DIR")

    emit(connect().call("ListJobs"), as_json, as_table)


@app.command()
def show(job: JobName, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """What a job is waiting for, and its latest rounds. --json has every round, with each agent's figures."""
    emit(
        connect().call("ShowJob", job=job, latest=None if as_json else job_view.SHOWN_ROUNDS), as_json, _with_next_step
    )


@app.command()
def watch(job: JobName, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Follow a job until it ends, with its curves on a terminal. Exits 1 unless it completes."""
    _watch_to_the_end(connect().watch(job), as_json)


@app.command()
def report(
    job: JobName,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: NAME-ID.html.")
    ] = None,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Write one self-contained HTML page: the curves, where the time went, and each agent's part."""
    from fedge_admin.report.page import render

    view = connect().call("ShowJob", job=job)
    path = output or Path(f"{check_name(view['name'])}-{check_name(view['id'])}.html")
    path.write_text(render(view), encoding="utf-8")
    emit({"job": view["id"], "file": str(path)}, as_json, lambda _: f"Wrote {path}.")


@app.command()
def logs(
    job: JobName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """A job's events and failures, and its output on devices whose owners share logs."""
    from fedge_admin.client import ENDED

    client, lines = connect(), list[dict[str, Any]]()
    while True:
        is_last = not follow or client.call("ShowJob", job=job, latest=0)["state"] in ENDED
        new = client.call("ReadLogs", job=job, after=lines[-1]["id"] if lines else 0)
        lines += new
        for line in new if not as_json else ():
            emit(line, False, lambda line: f"{line['time']} {line['source']}: " + line["text"].replace("\n", "\n  "))
        if is_last:
            return emit(lines, as_json, lambda _: "")
        time.sleep(1)


@app.command()
def pause(job: JobName, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Stop a job's work until it is resumed. Updates that are finished are not trained again."""
    _order("PauseJob", as_json, job=job)


@app.command()
def resume(
    job: JobName,
    rounds: Annotated[
        int | None, typer.Option(metavar="TOTAL", min=1, max=1_000_000, help="A new total, for a completed job too.")
    ] = None,
    from_round: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=1_000_000, help="Give up the rounds after this kept one.")
    ] = None,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Have a paused or failed job go on from its last round, or give a job more rounds."""
    _order("ResumeJob", as_json, job=job, rounds=rounds, from_round=from_round)


@app.command()
def abort(job: JobName, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """End a job and its workers. Its committed rounds can still be exported."""
    _order("AbortJob", as_json, job=job)


app.command("delete")(delete_jobs)


def _order(call: str, as_json: bool, **fields: Any) -> None:
    emit(connect().call(call, **fields, latest=None if as_json else 0), as_json, job_view.headline)


def _with_next_step(job: job_view.View) -> str:
    lines, name = [job_view.describe(job)], job["id"]
    if job["state"] == "completed":
        lines.append(f"Next: fedge model export {name} -o model.onnx, or fedge model promote {name}")
    elif job["state"] == "failed":
        lines.append("If it failed on a device, that device's own log has the error in full.")
        lines.append(f"After mending a device: fedge job resume {name}. After editing the job, submit it again.")
    return "\n".join(lines)


def _watch_to_the_end(views: Iterable[job_view.View], as_json: bool) -> None:
    job = job_view.follow(views)
    emit(job, as_json, _with_next_step)
    raise typer.Exit(0 if job["state"] == "completed" else 1)
