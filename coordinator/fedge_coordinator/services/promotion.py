"""Makes a version out of a job's round."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.errors import BadInput
from fedge.job import Job
from fedge.settings import schema
from fedge.settings.built_in import task_version
from fedge.settings.job import Evaluate
from fedge.text import check_name, suggest
from fedge.worker_messages import Fault, Request, WorkFailed
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.live.export import metadata_of, pin_round
from fedge_coordinator.model_versions import Contents, RolloutPolicy, Version
from fedge_coordinator.store.jobs import StoredJob

# What canaries and int8 go by where the job names no metric: the first of these that it reports.
_USUAL_METRICS = ("accuracy", "loss")
_NO_METRIC = "none"


async def promote(
    coordinator: Coordinator, job_name: str, which: str, name: str, asked: Mapping[str, Any], who: str, folder: Path
) -> Version:
    stored = await in_thread(coordinator.jobs.find, job_name)
    job, name = stored.job(), check_name(name or stored.name)
    if "onnx" not in job.method.formats:
        raise BadInput(f"the method {job.method.name} makes no ONNX file, so its model cannot be promoted")
    record, blobs = await in_thread(pin_round, coordinator.jobs, stored, which, folder)
    reported = (metric for each in coordinator.jobs.each_record(stored.id) for metric in each["metrics"])
    policy = _policy(job, asked, await in_thread(set, reported))
    source = blobs["model"].digest
    # Asked before the export too, which may take minutes.
    if same := await coordinator.rollouts.check_promotion(name, stored.id, record["round"], source, policy):
        return same
    metadata = metadata_of(stored, record)
    files = await _files(coordinator, stored, Request("export", record["round"], {"metadata": metadata}), blobs, folder)
    trained = await in_thread(coordinator.jobs.last_counted, stored.id, record["round"]) if "weights" in files else {}
    # Had it been deleted meanwhile, the devices would have dropped their part of a personal model.
    await in_thread(coordinator.jobs.find, stored.id)
    contents = Contents(
        job=stored.id,
        round=record["round"],
        source=source,
        metrics=record["metrics"],
        dataset=job.dataset,
        files={key: (blob.digest, blob.size) for key, blob in files.items()},
        task_version=task_version(job.task),
        stall=job.agents.stall,
        metadata=metadata if "weights" in files else {},
        kept_rounds=trained,
        sampled_in_secret=job.samples_in_secret,
    )
    return await coordinator.rollouts.promote(name, policy, contents, files, who)


def _policy(job: Job, asked: Mapping[str, Any], reported: set[str]) -> RolloutPolicy:
    policy = schema.validate(RolloutPolicy, {"select": job.agents.select, **asked}, "fedge model promote")
    evaluated = {name for name in reported if not name.startswith("train_")}
    if policy.metric not in ("", _NO_METRIC, *evaluated):
        raise BadInput(
            f"--metric: the job's evaluation reports no {policy.metric!r}; {suggest(policy.metric, evaluated)}"
        )
    choices = [policy.metric, job.evaluate.metric, *(_USUAL_METRICS if policy.canary or policy.int8 else ())]
    metric = "" if policy.metric == _NO_METRIC else next((n for n in choices if n and n in evaluated), "")
    if policy.int8 and not job.method.trains_a_network:
        raise BadInput(f"--int8 is for networks, and this job's method is {job.method.name}")
    if policy.int8 and not metric:
        raise BadInput("--int8 needs a metric by which devices judge what it loses; give --metric, or test data")
    rules = job.evaluate if metric == job.evaluate.metric else Evaluate(metric=metric)
    return policy.model_copy(update={"metric": metric, "lower_is_better": rules.gain(0, over=1) > 0})


async def _files(
    coordinator: Coordinator, stored: StoredJob, request: Request, blobs: Mapping[str, Blob], folder: Path
) -> dict[str, Blob]:
    """The ONNX file with its reference outputs, or, if only a device can make those, the shared weights."""
    common, made, reference = {key: blobs[key] for key in ("bundle", "schema")}, folder / "made", folder / "reference"
    try:
        await coordinator.local_worker.run(stored, request, blobs, made, more_outputs={"reference": reference})
    except WorkFailed as error:
        if error.fault != Fault.NEEDS_PRIVATE:
            raise
        return common | {"weights": blobs["model"]}
    files = {"model": made, "reference": reference}
    return common | {key: await in_thread(Blob.from_file, path) for key, path in files.items()}
