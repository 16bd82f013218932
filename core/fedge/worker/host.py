"""What surrounds any job's runner: patches, compressed uploads, and checking what the device has kept.

A runner sees whole models, writes whole updates, and is given only state that it can trust.
"""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import BinaryIO

import numpy as np

from fedge import compression
from fedge.job import Job
from fedge.methods.base import KEPT_PREFIX
from fedge.seeds import derive_seed
from fedge.tensors.layout import DTYPES, Array
from fedge.worker.kept_file import PRIVATE_ONLY, RESIDUAL, KeptFile, RawTensor, is_private
from fedge.worker.runners import Runner
from fedge.worker_messages import Files, Report, Request


class Host:
    def __init__(self, runner: Runner, read_job: Callable[[], Job], agent: str) -> None:
        self.runner, self._job, self._agent = runner, cache(read_job), agent

    def run(self, request: Request, inputs: Files, outputs: Files) -> Report:
        if request.kind == "patch":
            compression.write_patched(inputs["model"].read(), inputs["patch"].read(), outputs["result"])
            return Report()
        trusted, is_in_step = _recall(request, inputs)
        residual = trusted.tensors.pop(RESIDUAL, None)
        given = {name: file for name, file in inputs.items() if name not in ("kept", "kept_spare")}
        if trusted.tensors or ("kept" in inputs and is_in_step):
            given["kept"] = _in_memory(trusted)
        written = {name: io.BytesIO() for name in ("kept", *(["result"] if "codec" in request.options else []))}
        report = self.runner.run(request, given, {**outputs, **written})
        kept = KeptFile(KeptFile.read(written["kept"].getbuffer()).tensors, request.work)
        if "result" in written:
            inputs["model"].seek(0)
            upload = compression.Upload(inputs["model"].read(), written["result"].getvalue())
            self._send(request, upload, residual, kept, outputs["result"])
            self._job().method.after_rounding(_of_the_method(kept), upload.errors, report.metrics)
        if kept.tensors:
            kept.write(outputs["kept"])
        return replace(report, state_was_lost=not is_in_step and bool(kept.tensors or "kept" in inputs))

    def _send(
        self, request: Request, upload: compression.Upload, residual: RawTensor | None, kept: KeptFile, file: BinaryIO
    ) -> None:
        seed = derive_seed(self._job().seed, "codec", request.round, request.agent or self._agent)
        if left := upload.write(request.options["codec"], seed, bytes(residual.data) if residual else b"", file):
            kept.tensors[RESIDUAL] = RawTensor("U8", [len(left)], memoryview(left))


def _recall(request: Request, inputs: Files) -> tuple[KeptFile, bool]:
    """State that is out of step, or only part of what was kept, would steer training to a wrong point."""
    kept = _read(inputs.get("kept"))
    is_of_other_work = bool(kept.work and request.kept_work) and kept.work != request.kept_work
    if kept.is_whole and kept.work != PRIVATE_ONLY and not (is_of_other_work or request.is_out_of_step):
        return kept, True
    readable = kept.tensors if kept.is_whole else _read(inputs.get("kept_spare")).tensors | kept.tensors
    return KeptFile({name: tensor for name, tensor in readable.items() if is_private(name)}), False


def _read(file: BinaryIO | None) -> KeptFile:
    try:
        return KeptFile.read(file.read()) if file else KeptFile()
    except OSError:
        return KeptFile(is_whole=False)


def _in_memory(kept: KeptFile) -> BinaryIO:
    kept.write(file := io.BytesIO())
    file.seek(0)
    return file


def _of_the_method(kept: KeptFile) -> dict[str, Array]:
    """Views, through which the method changes what is kept."""
    return {
        name.removeprefix(KEPT_PREFIX): np.frombuffer(tensor.data, DTYPES[tensor.dtype]).reshape(tensor.shape)
        for name, tensor in kept.tensors.items()
        if name.startswith(KEPT_PREFIX) and tensor.dtype in DTYPES
    }
