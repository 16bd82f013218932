"""A job's model as a file for people."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.errors import BadInput, FedgeError
from fedge.job import Job
from fedge.methods import Method
from fedge.serving.provenance import provenance
from fedge.tensors.layout import as_state_dict
from fedge.worker_messages import Request
from fedge_coordinator.live.local_worker import LocalWorker
from fedge_coordinator.rounds.plan import HISTORY, STATE_PREFIX
from fedge_coordinator.store.jobs import SOURCE, JobStore, StoredJob


async def export_model(
    jobs: JobStore, local_worker: LocalWorker, id_or_name: str, file_format: str, which: str, folder: Path
) -> tuple[dict[str, Any], Iterator[bytes]]:
    """What the file is, and its bytes, which can be read for as long as `folder` exists."""
    stored = await in_thread(jobs.find, id_or_name)
    if file_format not in (formats := _formats(stored)):
        raise BadInput(f"for this job the format is one of {', '.join(formats)}, not {file_format!r}")
    # The weights can be had even if the job's code is damaged.
    of_the_job = () if file_format == "safetensors" else ("bundle", "schema")
    record, blobs = await in_thread(pin_round, jobs, stored, which, folder, (), of_the_job)
    about = {"job": stored.id, "name": stored.name, "round": record["round"], "metrics": record["metrics"]}
    metadata = metadata_of(stored, record)
    about["format"] = file_format
    if file_format == "safetensors":
        return about, as_state_dict(blobs["model"], metadata)
    request, path = Request("export", record["round"], {"metadata": metadata, "format": file_format}), folder / "made"
    report = await local_worker.run(stored, request, blobs, path)
    return about | report.metrics, (await in_thread(Blob.from_file, path)).chunks()


def metadata_of(stored: StoredJob, record: dict[str, Any]) -> dict[str, str]:
    return provenance(stored.id, stored.name, record)


def warm_start(store: JobStore, job: Job, folder: Path) -> dict[str, Blob]:
    """What `weights = "job:NAME"` brings: that job's default export, its history, and its server optimiser's state."""
    source = store.find(str(job.model.weights).removeprefix("job:"))
    if job.privacy.is_differential and source.id not in store.spent(source.id):
        raise BadInput(
            f"job {source.id} had no differential privacy, so no epsilon could cover a job that starts from it; "
            "if its data is public, export it as safetensors and name that file in [model] weights"
        )
    method = json.loads(source.settings).get("method", {}).get("name", "fedavg")
    is_same = set(method.split("+")) == set(job.method.name.split("+"))
    state = [STATE_PREFIX + name for name in job.method.inherited if is_same and not job.model.fresh]
    record, blobs = pin_round(store, source, "", folder, state, ())
    rounds = store.each_record(source.id, 0, record["round"])
    history = store.earlier_rounds(source.id) + [
        {"job": source.id, "round": each["round"], "metrics": each["metrics"]} for each in rounds
    ]
    # Had it been deleted meanwhile, the history would be cut short.
    store.find(source.id)
    return {
        "weights": Blob.write(as_state_dict(blobs["model"], {}), folder / "weights"),
        SOURCE: Blob.of(source.id.encode()),
        HISTORY: Blob.of(json.dumps(history).encode()),
        **{name: blobs[name] for name in state if name in blobs},
    }


def _formats(stored: StoredJob) -> tuple[str, ...]:
    """Its weights can be had even if its method is no longer installed."""
    with suppress(BadInput):
        return stored.job().method.formats
    return Method.formats


def pin_round(
    store: JobStore,
    stored: StoredJob,
    which: str,
    folder: Path,
    state: Sequence[str] = (),
    of_the_job: Sequence[str] = ("bundle", "schema"),
) -> tuple[dict[str, Any], dict[str, Blob]]:
    """The round may be collected or deleted at any moment, so its model and the others are linked into `folder`."""
    with store.hold():
        number = _choose_round(store, stored, which)
        records = store.records(stored.id, number - 1, number)
        blobs = store.blobs(stored.id, 0, of_the_job) | store.blobs(stored.id, number, ("model", *state))
        if "model" not in blobs or not records:
            store.check_kept(store.find(stored.id).id, number)
            raise FedgeError(f"job {stored.id} went back to an earlier round just now; try again")
        for name, blob in blobs.items():
            if isinstance(blob.source, Path):
                os.link(blob.source, folder / name)
                blobs[name] = Blob(blob.digest, blob.size, folder / name)
    return records[0], blobs


def _choose_round(store: JobStore, stored: StoredJob, which: str) -> int:
    if not (commit := store.progress(stored.id)):
        raise FedgeError(f"job {stored.id} has no model yet; `fedge job show {stored.id}` says why")
    last, best = commit[0], commit[1].get("best")
    if which == "best" and not best:
        raise BadInput("this job has no best round: name a metric under [evaluate] in job.toml, or use --round last")
    if which in ("", "best", "last"):
        return int(best["round"]) if best and which != "last" else last
    if not which.isdecimal() or len(which) > 9 or int(which) > last:
        raise BadInput(f"--round takes best, last or a number up to {last}, not {which!r}")
    return int(which)
