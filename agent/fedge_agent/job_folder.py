"""What the agent has on disk for a job, until that ends.

work/JOB/blobs/     the inputs of the latest assignment, whole or in part; those that came inline stay in memory
work/JOB/results/   finished work of the latest round, until the next begins
work/JOB/code/      the job's folder
"""

import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError

from fedge import bundle
from fedge.blob import INLINE_BYTES, WHOLE_BYTES, Blob
from fedge.errors import BadInput
from fedge.files import sync, write_durably
from fedge.link.transfer import bytes_arrived
from fedge.settings.privacy import Privacy
from fedge.settings.schema import parse_toml, validate
from fedge.v1.fleet_pb2 import Assignment, Result
from fedge.v1.fleet_pb2 import Blob as NamedBlob
from fedge.worker.device_state import DeviceState

# The ids and digests that a coordinator sends become file names.
SAFE_ID = re.compile("[0-9a-f]{8,64}")
# Shorter work is cheaper to do again after a power cut than to sync, and syncing wears SD cards.
WORTH_SYNCING_SECONDS = 5.0
# A round of trees has many results. Older ones are read from disk or made again, should they be asked for again.
_RESULTS_IN_MEMORY = 4


@dataclass(frozen=True)
class Code:
    folder: Path
    digest: str
    name: str
    task: str
    dataset: str
    privacy: Privacy = field(default_factory=Privacy)


@dataclass(frozen=True)
class Finished:
    result: Result
    payload: Blob


class JobFolder:
    def __init__(self, state_dir: Path, job_id: str) -> None:
        self.code: Code | None = None
        self._root, self.kept = state_dir / "work" / job_id, DeviceState(state_dir, job_id)
        self._blobs, self._results = self._root / "blobs", self._root / "results"
        for folder in (self._blobs, self._results):
            folder.mkdir(parents=True, exist_ok=True)
        # Blobs found here at start are checked again before use, since they were never synced.
        self._on_disk = {path.name: path for path in self._blobs.iterdir()}
        self._whole: dict[str, Path | bytes] = {}
        self._result_files = {path.name for path in self._results.iterdir()}
        self._finished: dict[str, Finished] = {}
        # Old files end up as these, to be written over by the next download and the next result.
        self.spare_blob = self._root / "spare"
        # A result once it has been clipped or masked.
        self.guarded = self._root / "guarded"
        self.outputs = {"result": self._root / "result", "kept": self._root / "kept"}

    def has(self, digest: str) -> bool:
        return digest in self._whole

    def missing_bytes(self, blob: NamedBlob) -> int:
        return 0 if self.has(blob.digest) else blob.size - bytes_arrived(self._blobs / blob.digest, blob.size)

    def can_patch(self, assignment: Assignment) -> bool:
        """A base found on disk after a restart may be torn, which the digest of the outcome then shows."""
        base = assignment.patch_base
        may_have_base = self.has(base) or (base in self._on_disk and self._on_disk[base].exists())
        return may_have_base and not self.has(assignment.inputs["model"].digest)

    def blob_path(self, digest: str) -> Path:
        if digest not in self._on_disk:
            self._on_disk[digest] = self._blobs / digest
        return self._on_disk[digest]

    def source(self, digest: str) -> Path | bytes:
        return self._whole[digest] if self.has(digest) else self.blob_path(digest)

    def mark_whole(self, digest: str, source: Path | bytes) -> None:
        self._whole[digest] = source

    def keep_only(self, digests: Collection[str]) -> None:
        for digest in self._on_disk.keys() - digests:
            _recycle(self._on_disk.pop(digest), self.spare_blob)
        self._whole = {digest: source for digest, source in self._whole.items() if digest in digests}

    def unpack(self, packed: Blob) -> Code:
        self.code = unpack_code(packed, self._root / "code")
        return self.code

    def finished(self, assignment: Assignment) -> Finished | None:
        return self._finished.get(_stem(assignment))

    def may_have_saved(self, assignment: Assignment) -> bool:
        return f"{_stem(assignment)}.result" in self._result_files

    def load_saved(self, assignment: Assignment) -> Finished | None:
        """Work finished before a restart, if it came through whole."""
        stem = _stem(assignment)
        with suppress(OSError, DecodeError):
            result = Result.FromString((self._results / f"{stem}.result").read_bytes())
            payload = Blob.from_file(self._results / stem)
            if (result.assignment, result.payload.digest) == (assignment.id, payload.digest):
                self._finished[stem] = Finished(result, payload)
        return self.finished(assignment)

    def is_quick_to_finish(self, seconds: float) -> bool:
        sizes = {name: path.stat().st_size for name, path in self.outputs.items()}
        return seconds < WORTH_SYNCING_SECONDS and sizes["result"] <= WHOLE_BYTES and not sizes["kept"]

    def finish(self, assignment: Assignment, result: Result) -> Finished:
        """Take in what the worker wrote, and complete `result` with it."""
        stem, written = _stem(assignment), self.outputs["result"]
        if (size := written.stat().st_size) > assignment.max_result_bytes:
            written.unlink()
            raise BadInput(f"its result has {size} bytes, and this exchange allows {assignment.max_result_bytes}")
        if assignment.kind == "train" and self.outputs["kept"].stat().st_size:
            self.kept.save(self.outputs["kept"], assignment.round)
        is_precious = result.seconds >= WORTH_SYNCING_SECONDS
        if is_saved := is_precious or size > WHOLE_BYTES:
            self._result_files.add(stem)
            payload = Blob.from_file(written.replace(self._results / stem))
        else:
            payload = Blob.of(written.read_bytes())
        result.payload.digest, result.payload.size = payload.digest, payload.size
        if is_saved:
            self._save(stem, result, is_precious)
        self._finished[stem] = finished = Finished(result, payload)
        for older in list(self._finished)[:-_RESULTS_IN_MEMORY]:
            del self._finished[older]
        return finished

    def forget_results(self, before_round: int = 0, assignment_id: str = "") -> bool:
        """Whether there was any to forget."""

        def is_stale(name: str) -> bool:
            number, _, rest = name.lstrip(".").partition("-")
            return not number.isdecimal() or int(number) < before_round or rest.partition(".")[0] == assignment_id

        stale = list(filter(is_stale, self._finished))
        for stem in stale:
            del self._finished[stem]
        for name in list(filter(is_stale, self._result_files)):
            _recycle(self._results / name, self.outputs["result"])
            self._result_files.remove(name)
        return bool(stale)

    def _save(self, stem: str, result: Result, durably: bool) -> None:
        path = self._results / f"{stem}.result"
        self._result_files.add(path.name)
        if not durably:
            path.write_bytes(result.SerializeToString())
            return
        sync(self._results / stem)
        write_durably(path, result.SerializeToString())
        # The job's folder, work/ and the state folder: each names a folder that was made without a sync.
        for folder in self._results.parents[:3]:
            sync(folder)


def unpack_code(packed: Blob, folder: Path) -> Code:
    """The task, dataset and privacy are read from the bundle, so that the hash that an owner approves covers them."""
    shutil.rmtree(folder, ignore_errors=True)
    bundle.unpack(packed, folder)
    job = parse_toml((folder / "job.toml").read_bytes(), "job.toml")
    if not all(isinstance(job.get(key), str | int) for key in ("name", "task", "dataset")):
        raise BadInput("job.toml lacks a name, a task or a dataset")
    privacy = validate(Privacy, job.get("privacy", {}), "job.toml: privacy")
    return Code(folder, packed.digest, str(job["name"]), str(job["task"]), str(job["dataset"]), privacy)


def _stem(assignment: Assignment) -> str:
    return f"{assignment.round}-{assignment.id}"


def _recycle(path: Path, spare: Path) -> None:
    with suppress(FileNotFoundError):
        if path.stat().st_size > INLINE_BYTES:
            spare.unlink(missing_ok=True)
            path.rename(spare)
        else:
            path.unlink()
