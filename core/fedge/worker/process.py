"""A daemon's handle on one worker. Nothing that the worker sends is trusted, and none of it is unpickled."""

import asyncio
import json
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from fedge import text
from fedge.worker_messages import (
    MAX_MESSAGE_BYTES,
    MAX_METRIC_NAME,
    MAX_METRICS,
    Fault,
    Report,
    Request,
    Setup,
    WorkFailed,
)

_WATCH_SECONDS = 0.5
_MAX_LINE_BYTES = 4096
# Less CPU than this between two looks is a timer ticking, not work.
_BUSY_CPU_SECONDS = 0.02
_PASSED_ON = {
    *("PATH", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
}


class Worker:
    """Started at once, and warm until `close`. The process is replaced, not reused, after a fault of its own."""

    def __init__(self, setup: Setup, on_output: Callable[[str], None], memory_limit: int | None = None) -> None:
        self.progress = ""
        self._setup, self._on_output, self._memory_limit = setup, on_output, memory_limit
        self._loop = asyncio.get_running_loop()
        self._answer: asyncio.Future[Report] | None = None
        self._partial_line, self._cpu_seconds, self._active_at, self._is_frozen = b"", 0.0, 0.0, False
        Path(setup.scratch).mkdir(parents=True, exist_ok=True)
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-PBu", "-m", "fedge.worker.main", str(theirs.fileno()), json.dumps(asdict(setup))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                cwd=setup.job_folder,
                env=_environment(setup),
                start_new_session=True,
            )
        assert self._process.stdout
        self._output = self._process.stdout
        for source, reader in ((self._socket, self._read_message), (self._output, self._read_output)):
            os.set_blocking(source.fileno(), False)
            self._loop.add_reader(source.fileno(), reader)

    @property
    def is_alive(self) -> bool:
        return not self._output.closed and self._process.poll() is None

    @property
    def is_busy(self) -> bool:
        return self._answer is not None and not self._answer.done()

    async def call(
        self,
        request: Request,
        inputs: Mapping[str, Path | bytes],
        outputs: Mapping[str, Path],
        stall_seconds: float = 600,
    ) -> Report:
        """Raises WorkFailed. Cancelling the call ends the worker."""
        paths = {name: source for name, source in inputs.items() if isinstance(source, Path)}
        small = {name: source for name, source in inputs.items() if isinstance(source, bytes)}
        names = {"small": {name: len(data) for name, data in small.items()}, "inputs": [*paths], "outputs": [*outputs]}
        message, descriptors = json.dumps({"request": vars(request), **names}), [os.memfd_create("inputs")]
        try:
            os.writev(descriptors[0], list(small.values()))
            descriptors.extend(os.open(path, os.O_RDONLY) for path in paths.values())
            # Not emptied first, which would give up their pages and have ext4 flush them.
            descriptors.extend(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600) for path in outputs.values())
            with suppress(BrokenPipeError):
                socket.send_fds(self._socket, [message.encode()], descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

        # Only now, or a file that cannot be opened would leave the worker busy, and so never ended.
        self._answer = self._loop.create_future()
        self.progress, self._active_at = "", time.monotonic()
        self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch, stall_seconds)
        try:
            return await self._answer
        except BaseException as error:
            # In a simulation, one agent's fault in job code must not cost all the others a new worker.
            harmless = (Fault.JOB,) if self._setup.split else ()
            if not (isinstance(error, WorkFailed) and (error.fault.declines or error.fault in harmless)):
                self.close()
            raise
        finally:
            self._timer.cancel()

    def freeze(self, frozen: bool) -> None:
        if frozen != self._is_frozen:
            self._is_frozen = frozen
            self._signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def close(self) -> None:
        if self._output.closed:
            return
        self._signal(signal.SIGKILL)
        self._read_output()
        for source in (self._socket, self._output):
            self._loop.remove_reader(source.fileno())
            source.close()
        if self._answer:
            self._answer.cancel()
        self._loop.run_in_executor(None, self._clean_up)

    def _clean_up(self) -> None:
        self._process.wait()
        shutil.rmtree(self._setup.scratch, ignore_errors=True)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if not self._output.closed:
                os.killpg(self._process.pid, number)

    def _watch(self, stall_seconds: float) -> None:
        if trouble := self._trouble(stall_seconds):
            self._fail(trouble)
        self._timer = self._loop.call_later(_WATCH_SECONDS, self._watch, stall_seconds)

    def _fail(self, reason: str) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(WorkFailed(Fault.SYSTEM, f"system fault: {reason}"))

    def _trouble(self, stall_seconds: float) -> str | None:
        if (status := self._process.poll()) is not None:
            if status == -signal.SIGKILL:
                return "the worker was killed (SIGKILL), most likely for want of memory"
            return f"the worker died ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
        cpu_seconds, memory = _usage(self._process.pid, self._memory_limit is not None)
        if self._is_frozen or abs(cpu_seconds - self._cpu_seconds) > _BUSY_CPU_SECONDS:
            self._active_at = time.monotonic()
        self._cpu_seconds = cpu_seconds
        if self._memory_limit and memory > self._memory_limit:
            return f"the worker took {text.size(memory)} of memory; the owner allows {text.size(self._memory_limit)}"
        if time.monotonic() - self._active_at > stall_seconds:
            return f"the worker stalled: no step and no CPU use for {text.duration(stall_seconds)}"
        return None

    def _read_message(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(MAX_MESSAGE_BYTES)
        if not data:
            self._loop.remove_reader(self._socket.fileno())
        elif self._answer and not self._answer.done():
            try:
                self._take(data, self._answer)
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                self._fail("the worker sent a message that makes no sense")

    def _take(self, data: bytes, answer: asyncio.Future[Report]) -> None:
        message = json.loads(data)
        if "step" in message:
            self.progress = f"step {int(message['step'])} of {int(message['steps'])}"[:60]
            self._active_at = time.monotonic()
        elif "fault" in message:
            reason, private = (_clean(message[key], 2000) for key in ("reason", "private"))
            answer.set_exception(WorkFailed(Fault(message["fault"]), reason, private))
        else:
            metrics = list(message["metrics"].items())[:MAX_METRICS]
            samples = min(max(int(message["samples"]), 0), 2**53)
            named = {_clean(name, MAX_METRIC_NAME): float(value) for name, value in metrics}
            answer.set_result(Report(samples, named, bool(message["state_was_lost"])))

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._output.fileno(), 65536)
            *lines, self._partial_line = (self._partial_line + data).replace(b"\r", b"\n").split(b"\n")
            if not data:
                self._loop.remove_reader(self._output.fileno())
            if not data or len(self._partial_line) > _MAX_LINE_BYTES:
                lines, self._partial_line = [*lines, self._partial_line], b""
            for line in filter(None, lines):
                self._on_output(line[:_MAX_LINE_BYTES].decode(errors="replace"))


def _clean(value: object, limit: int) -> str:
    return str(value)[:limit].encode(errors="replace").decode()


def _usage(pid: int, with_memory: bool) -> tuple[float, int]:
    """CPU seconds and memory of a worker and its children. Pages that they share count once."""
    cpu_seconds, memory = 0.0, 0
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (worker, *worker.children(recursive=True)):
            cpu_seconds += sum(process.cpu_times()[:4])
            memory += process.memory_full_info().pss if with_memory else 0
    return cpu_seconds, memory


def _environment(setup: Setup) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if name in _PASSED_ON},
        **({"OMP_NUM_THREADS": str(setup.threads)} if setup.threads else {}),
        "HOME": setup.scratch,
        "TMPDIR": setup.scratch,
        # torch asks for a user's name, and a container's user may have none.
        "USER": "fedge",
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONHASHSEED": "0",
        "ORT_DISABLE_TELEMETRY": "1",
        # Idle OpenMP threads otherwise spin for so long that two workers on one machine starve each other.
        "GOMP_SPINCOUNT": "2000",
        # The most that glibc would raise these to by itself. With less, each step's tensors are paged in anew.
        "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
        "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20),
    }
