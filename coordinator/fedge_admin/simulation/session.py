"""A simulation from its options to its result."""

import asyncio
import json
import queue
import secrets
import tempfile
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fedge import text
from fedge.errors import BadInput, FedgeError
from fedge.onnx_files.external import unpack
from fedge.serving.provenance import provenance
from fedge.settings.schema import validate
from fedge.tensors.layout import as_state_dict
from fedge_admin import job_view
from fedge_admin.job_files import JobFiles, read_job
from fedge_admin.output import note
from fedge_admin.report.page import render
from fedge_admin.simulation.compare import compare
from fedge_admin.simulation.options import Options
from fedge_admin.simulation.population import populate
from fedge_admin.simulation.run import Run
from fedge_admin.simulation.stage import Stage
from fedge_coordinator.rounds.summary import summarise

View = dict[str, Any]
_EXPORTS = ("job.json", "report.html", "model.safetensors", "model.onnx", "model.xgboost.json", "model.onnx.data")


def simulate(
    job: str | Path, dataset: str | Path, *, out: str | Path | None = None, quiet: bool = False, **options: Any
) -> View:
    """Run the job folder `job` on `dataset`, and return what `fedge simulate --json` prints.

    `options` are the command's, such as `agents=100, split="dirichlet:0.5"`. Bad input raises BadInput. A job that
    fails is returned, with its "state" and "reason".
    """
    files, data = read_job(Path(job).expanduser()), Path(dataset).expanduser().absolute()
    if not data.exists():
        raise BadInput(f"the dataset {data} does not exist")
    if (files.job.model.weights or "").startswith("job:"):
        raise BadInput("[model] weights names a coordinator's job; export that as safetensors, and name the file")
    chosen, folder = validate(Options, options, "simulate"), None if out is None else Path(out).expanduser()
    work = partial(_simulate, files, data, chosen, folder, (lambda line: None) if quiet else note)
    with closing(_published_by(work)) as views:
        if not quiet:
            return dict(job_view.follow(views))
        for view in views:
            last = view
        return last


async def _simulate(
    files: JobFiles,
    data: Path,
    options: Options,
    out: Path | None,
    say: Callable[[str], None],
    publish: Callable[[View], None],
) -> None:
    with tempfile.TemporaryDirectory(prefix="fedge-simulate-", ignore_cleanup_errors=True) as name:
        job, population = files.job, populate(data, options, Path(name, "data"))
        agents = text.count(len(population.agents), "agent")
        if job.privacy.secure_aggregation and len(population.agents) < job.privacy.min_cohort:
            raise BadInput(f"a secure sum needs {job.privacy.min_cohort} agents, and this has {agents}; add some")
        if len(population.agents) < job.quorum():
            raise BadInput(f"{agents} cannot reach the job's quorum of {job.quorum()}; add some, or lower [agents] min")
        if out:
            out.mkdir(parents=True, exist_ok=True)
        with Stage(files, population, Path(name), say) as stage:
            stage.start_pool(options)
            run = Run(stage, job, population.agents, options)
            view = partial(_view, f"sim-{secrets.token_hex(4)}", text.timestamp(time.time()), stage, run)
            try:
                reason = await run.play(on_step=lambda kind: publish(view("running", f"round {run.round}: {kind}")))
                result = view("completed", reason)
            except FedgeError as error:
                result = view("failed", str(error))
            result["summary"] = summarise(_on_the_virtual_clock(run))
            if options.compare and result["state"] == "completed":
                publish(result | {"state": "running", "reason": f"comparing with {' and '.join(options.compare)}"})
                result["comparison"] = await compare(stage, run, options)
            if out:
                await _export(stage, run, result, out, say)
            publish(result)


def _view(job_id: str, started: str, stage: Stage, run: Run, state: str, reason: str) -> View:
    last = run.checkpoints.get("last")
    return {
        "id": job_id,
        "name": run.job.name,
        "state": state,
        "reason": reason,
        "round": last.round if last else 0,
        "total_rounds": run.job.rounds,
        "best": last.memo.get("best") if last else None,
        "metric": run.job.evaluate.metric,
        "method": run.job.method.name,
        "submitted": started,
        "submitted_by": "fedge simulate",
        "dataset": run.job.dataset,
        "hash": stage.files.bundle.digest,
        "agents": len(stage.population.agents),
        "workers": len(stage.pool),
        "virtual_seconds": round(run.fleet.now, 6),
        "rounds": list(run.records),
        **({"privacy": run.privacy()} if run.job.privacy.is_on else {}),
    }


def _on_the_virtual_clock(run: Run) -> list[View]:
    return [record | {"seconds": record["virtual_seconds"]} for record in run.records]


async def _export(stage: Stage, run: Run, result: View, out: Path, say: Callable[[str], None]) -> None:
    """The record and the weights come first, so that a model that ONNX cannot hold loses nothing."""
    record, report, weights, graph, booster, _data = paths = [out / name for name in _EXPORTS]
    for path in paths:
        path.unlink(missing_ok=True)
    record.write_text(json.dumps(result))
    report.write_text(render(result | {"rounds": _on_the_virtual_clock(run)}), encoding="utf-8")
    if run.records:
        number, blobs = run.exported()
        metadata = provenance(result["id"], result["name"], run.records[number - 1])
        with weights.open("wb") as file:
            file.writelines(as_state_dict(blobs["model"], metadata))
        if "xgboost" in run.job.method.formats:
            booster.write_bytes((await stage.local_worker.export(number, blobs, metadata, "xgboost"))[0].read())
        try:
            exported, _ = await stage.local_worker.export(number, blobs, metadata)
            with graph.open("wb") as file:
                file.writelines(exported.chunks())
            unpack(graph, graph)
        except FedgeError as error:
            if not run.job.private and result["state"] == "completed":
                raise FedgeError(f"wrote {record} and {weights}, but not {graph.name}: {error}") from None
            say(f"{graph.name} was not written: {error}")
    result["files"] = [str(path) for path in paths if path.exists()]


def _published_by(work: Callable[[Callable[[View], None]], Coroutine[Any, Any, None]]) -> Generator[View, None, None]:
    """The work has a thread of its own, since a notebook's thread already runs an event loop."""
    views: queue.SimpleQueue[View | None] = queue.SimpleQueue()
    loop = asyncio.new_event_loop()
    task = loop.create_task(work(views.put))

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([task]))

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).add_done_callback(lambda _: views.put(None))
        try:
            yield from iter(views.get, None)
        finally:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(task.cancel)
    task.result()
