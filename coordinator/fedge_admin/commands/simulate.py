"""`fedge simulate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedge import text
from fedge.command import AsJson
from fedge_admin import job_view
from fedge_admin.commands.local import JobDatasets, JobFolder, clean_up_when_ended, datasets_for
from fedge_admin.output import emit, table


def _option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description)


def simulate(
    folder: JobFolder,
    dataset: JobDatasets = None,
    agents: Annotated[int | None, _option("N", "Default: 10, or one for each folder or value.")] = None,
    split: Annotated[str | None, _option("HOW", "iid (default), dirichlet:A, labels:K, column:C or folders.")] = None,
    compare: Annotated[str | None, _option("pooled,alone", "Also train on all the data, or on each agent's.")] = None,
    out: Annotated[Path | None, _option("DIR", "Write the model, job.json and report.html here.")] = None,
    dropout: Annotated[float | None, _option("P", "The chance that an invited agent misses a round.")] = None,
    slow: Annotated[float | None, _option("SHARE", "The share of agents that are slow, such as 0.2.")] = None,
    slowdown: Annotated[float | None, _option("X", "How many times slower they are. Default: 10.")] = None,
    speed: Annotated[float | None, _option("ITEMS", "An agent's items a second; 0 measures. Default: 1000.")] = None,
    link: Annotated[float | None, _option("MBIT", "Each agent's link, in Mbit/s. Default: no limit.")] = None,
    workers: Annotated[int | None, _option("N", "Processes that the agents share. Default: one a core.")] = None,
    threads: Annotated[int | None, _option("N", "Threads for each of them. Default: 1.")] = None,
    device: Annotated[str | None, _option("auto|cpu|cuda|cuda:N", "Default: auto.")] = None,
    ray: Annotated[str | None, _option("ADDRESS", "Run the workers on this Ray cluster.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run a job on virtual agents, with no daemons or certificates. Exits 1 unless it completes."""
    given = dict(locals())
    from fedge.daemon.service import reuse_chunk_memory
    from fedge_admin import simulation
    from fedge_admin.job_files import read_job
    from fedge_admin.simulation.options import Options

    name = read_job(folder).job.dataset
    paths = datasets_for(name, dataset)
    clean_up_when_ended()
    reuse_chunk_memory()
    given["datasets"] = paths
    options = {key: given[key] for key in Options.model_fields if given[key] is not None}
    job = simulation.simulate(folder, paths[name], out=out, **options)
    emit(job, as_json, _describe)
    raise typer.Exit(0 if job["state"] == "completed" else 1)


def _describe(job: dict[str, Any]) -> str:
    agents, clock = text.count(job["agents"], "agent"), text.duration(job["virtual_seconds"])
    parts = [job_view.describe(job), f"{agents} took {clock} on the virtual clock. TIME is this machine's."]
    parts += _comparison(job["comparison"]) if "comparison" in job else []
    return "\n\n".join(parts + ([f"Wrote {', '.join(job['files'])}."] if "files" in job else []))


def _comparison(comparison: dict[str, Any]) -> list[str]:
    if "error" in comparison:
        return [f"Nothing to compare: {comparison['error']}."]
    each = comparison.get("agents", {})
    overall = [{"trained": way.replace("_", " "), **score} for way, score in comparison.items() if way != "agents"]
    by_agent = [{"agent": agent, "trained": way, **score} for agent in each for way, score in each[agent].items()]
    return [table(rows, dict.fromkeys(name for row in rows for name in row)) for rows in (by_agent, overall) if rows]
