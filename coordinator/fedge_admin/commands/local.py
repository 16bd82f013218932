"""Commands that need no coordinator."""

import signal
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from fedge import text
from fedge.command import AsJson, parse_datasets
from fedge.errors import BadInput
from fedge_admin import job_view, starter
from fedge_admin.output import cell, emit

JobFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The job's folder.")]
JobDatasets = Annotated[
    list[str] | None,
    typer.Option("--dataset", metavar="[NAME=]PATH", help="Data on this machine. Default NAME: the job's dataset."),
]


def demo(
    name: Annotated[str, typer.Argument(metavar="NAME", help="digits, trees or gossip.")] = "digits",
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to leave model.onnx.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Train on real agents on this machine, put the model on them, and leave model.onnx."""
    from fedge_admin.demo import run_demo

    clean_up_when_ended()
    done = run_demo(name, out)
    score = f"In onnxruntime, {done['model']} {done['verdict']}.\n{done['prediction']}"
    emit(done, as_json, lambda job: f"{job_view.describe(job, 5)}\n\n{score}\nFor a job of your own: fedge new my-job")


def new(
    folder: JobFolder,
    template: Annotated[
        str, typer.Option(metavar="NAME", help="digits, gossip, images, table, trees, reid or streams.")
    ] = "digits",
    as_json: AsJson = False,
) -> None:
    """Make a job that runs as it is, with sample data. DIR may already hold a script of yours."""
    from fedge_admin.job_files import read_job

    files = starter.create_job(folder, template)
    starter.write_sample(template, data := starter.folder_for_sample(folder))
    next_step = f"fedge check {folder} --dataset {read_job(folder).job.dataset}={data}"
    made = {"folder": str(folder), "files": files, "next": next_step}
    emit(made, as_json, lambda _: f"Wrote {', '.join(files)} and sample data in {folder}. Try it:\n  {next_step}")


def check(folder: JobFolder, dataset: JobDatasets = None, as_json: AsJson = False) -> None:
    """Run one round and an export on this machine, before a fleet sees the job."""
    import asyncio

    from fedge_admin.check import Check, describe_export
    from fedge_admin.job_files import read_job

    files = read_job(folder)
    paths = datasets_for(files.job.dataset, dataset)

    async def run(scratch: Path) -> dict[str, object]:
        return await Check(files, paths[files.job.dataset], scratch).run()

    clean_up_when_ended()
    with tempfile.TemporaryDirectory(prefix="fedge-check-", ignore_cleanup_errors=True) as scratch:
        result = asyncio.run(run(Path(scratch)))
    trained_on = f"on {result['samples']} samples" if result["samples"] else "a round"
    emit(
        result,
        as_json,
        lambda r: (
            f"ok  trained {trained_on} in {text.duration(r['seconds'])}: {cell(r['metrics'])}\n"
            f"ok  the model is {text.size(r['model_bytes'])}, and its ONNX export matches it\n"
            f"{describe_export(r['onnx'])}hash {r['hash']}\nNext: fedge job submit {folder} --wait"
        ),
    )


def datasets_for(name: str, given: list[str] | None) -> dict[str, Path]:
    """The paths of `--dataset`, among which must be the job's own, `name`."""
    paths = parse_datasets([each if "=" in each or not each else f"{name}={each}" for each in given or ()])
    if name not in paths:
        raise BadInput(f"the job reads the dataset {name!r}; give --dataset {name}=PATH")
    return paths


def clean_up_when_ended() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
