"""A job's model as a file for people."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedge import __version__
from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.errors import BadInput, FedgeError
from fedge.tensors.layout import as_state_dict
from fedge.text import listing
from fedge.worker.messages import Request
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.store.jobs import JobStore, StoredJob

FORMATS = ("onnx", "safetensors")


async def export_model(
    coordinator: Coordinator, id_or_name: str, file_format: str, which: str, folder: Path
) -> tuple[dict[str, Any], Iterator[bytes]]:
    """What the file is, and its bytes, which can be read for as long as `folder` exists."""
    if file_format not in FORMATS:
        raise BadInput(f"the format is one of {', '.join(FORMATS)}, not {file_format!r}")
    stored = await in_thread(coordinator.jobs.find, id_or_name)
    record, blobs = await in_thread(_pin_round, coordinator.jobs, stored, which, folder)
    about = {"job": stored.id, "name": stored.name, "round": record["round"], "metrics": record["metrics"]}
    metadata = {f"fedge.{key}": json.dumps(v) if key == "metrics" else str(v) for key, v in about.items()}
    metadata["fedge.version"] = __version__
    about["format"] = file_format
    if file_format == "safetensors":
        return about, as_state_dict(blobs["model"], metadata)
    request, path = Request("export", record["round"], {"metadata": metadata}), folder / "model.onnx"
    report = await coordinator.workshop.run(stored, request, blobs, path)
    return about | report.metrics, (await in_thread(Blob.from_file, path)).chunks()


def _pin_round(store: JobStore, stored: StoredJob, which: str, folder: Path) -> tuple[dict[str, Any], dict[str, Blob]]:
    """A running job may collect the model at any moment, so it is linked into `folder`."""
    number = _choose_round(store, stored, which)
    first, model = store.blobs(stored.id, 0), store.blobs(stored.id, number).get("model")
    if model is None:
        kept = listing(map(str, reversed(store.kept_rounds(stored.id))), 25)
        raise BadInput(f"the model of round {number} is not kept; these rounds are: {kept}")
    if isinstance(model.source, Path):
        os.link(model.source, folder / "model")
        model = Blob(model.digest, model.size, folder / "model")
    blobs = {"bundle": first["bundle"], "schema": first["schema"], "model": model}
    return store.records(stored.id, number - 1, number)[0], blobs


def _choose_round(store: JobStore, stored: StoredJob, which: str) -> int:
    if not (commit := store.last_commit(stored.id)):
        raise FedgeError(f"job {stored.id} has no model yet; `fedge job show {stored.id}` says why")
    last, best = commit[0].round, commit[0].memo.get("best")
    if which == "best" and not best:
        raise BadInput("this job has no best round: name a metric under [evaluate] in job.toml, or use --round last")
    if which in ("", "best", "last"):
        return int(best["round"]) if best and which != "last" else last
    if not which.isdecimal() or len(which) > 9 or int(which) > last:
        raise BadInput(f"--round takes best, last or a number up to {last}, not {which!r}")
    return int(which)
