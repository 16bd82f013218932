"""A daemon's handle on one worker. Nothing that the worker sends is trusted, and none of it is unpickled."""

import asyncio
import json
import math
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedge import text
from fedge.worker.watch import Watch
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
# Work that no coordinator can withdraw may show no step for ten stall limits, and as long again for each GiB of input.
_STALLS_TO_GIVE_UP, _LEAST_SECONDS_TO_GIVE_UP = 10, 60.0
_PASSED_ON = {
    *("PATH", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD"),
    *("CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"),
}


class Worker:
    """Started at once, and warm until `close`. The process is replaced, not reused, after a fault of its own."""

    def __init__(self, setup: Setup, on_output: Callable[[str], None], memory_limit: int | None = None) -> None:
        self._setup, self._on_output, self._memory_limit = setup, on_output, memory_limit
        self._loop, self._watch = asyncio.get_running_loop(), Watch(setup.dataset, memory_limit is not None)
        # Of the call under way.
        self._answer: asyncio.Future[Report] | None = None
        self._step, self._stall_seconds, self._give_up_seconds = "", math.inf, math.inf
        self._idle = asyncio.Event()
        self._idle.set()
        self._partial_line, self._is_frozen = b"", False
        # How the last call failed, if it did.
        self.last_fault: Fault | None = None
        Path(setup.scratch).mkdir(parents=True, exist_ok=True)
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        shared = [theirs.fileno(), self._watch.board]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-PBu", "-m", "fedge.worker.main", *map(str, shared), json.dumps(asdict(setup))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=shared,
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
        return self._answer is not None

    @property
    def is_withdrawn(self) -> bool:
        return self.is_busy and self._watch.is_asked_to_stop

    @property
    def stepless_seconds(self) -> float:
        return self._watch.stepless_seconds if self.is_busy else 0.0

    @property
    def is_stalled(self) -> bool:
        return self.stepless_seconds > self._stall_seconds

    @property
    def progress(self) -> str:
        stalled = f"no step for {text.duration(self.stepless_seconds)}" if self.is_stalled else ""
        return ", ".join(filter(None, [self._step, stalled]))

    async def call(
        self,
        request: Request,
        inputs: Mapping[str, Path | bytes],
        outputs: Mapping[str, Path],
        stall_seconds: float = 600,
        gives_up: bool = False,
    ) -> Report:
        """Raises WorkFailed. Cancelling the call ends the worker, unless the work was withdrawn first.

        Work that uses the CPU and shows no step goes on for as long as the caller waits, unless that `gives_up`.
        """
        assert not self.is_busy
        self._give_up_seconds = _give_up_seconds(stall_seconds, inputs) if gives_up else math.inf
        self._watch.begin()
        self._send(request, inputs, outputs)
        # Only now, or a file that cannot be opened would leave the worker busy, and so never ended.
        answer: asyncio.Future[Report] = self._loop.create_future()
        self._answer, self._stall_seconds = answer, stall_seconds
        self._idle.clear()
        self._timer = self._loop.call_later(_WATCH_SECONDS, self._look)
        try:
            return await answer
        finally:
            if self._answer is answer and not self.is_withdrawn:
                self.close()

    def withdraw(self) -> None:
        """Have the work stop at its next step, and the worker stay warm. It may write its outputs until it is idle."""
        if self.is_busy:
            self._watch.ask_to_stop()
            self._step = ""

    async def until_idle(self) -> None:
        await self._idle.wait()

    def freeze(self, frozen: bool) -> None:
        if frozen != self._is_frozen:
            self._is_frozen = frozen
            self._signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def close(self, why: str = "the worker was ended") -> None:
        """A call under way fails with `why`."""
        if self._output.closed:
            return
        self._signal(signal.SIGKILL)
        self._read_output()
        for source in (self._socket, self._output):
            self._loop.remove_reader(source.fileno())
            source.close()
        self._watch.close()
        self._end_call(_system_fault(why))
        self._loop.run_in_executor(None, self._clean_up)

    def _send(self, request: Request, inputs: Mapping[str, Path | bytes], outputs: Mapping[str, Path]) -> None:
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

    def _end_call(self, outcome: Report | WorkFailed) -> None:
        answer, self._answer = self._answer, None
        if not answer:
            return
        self._timer.cancel()
        self._idle.set()
        self._step, self.last_fault = "", outcome.fault if isinstance(outcome, WorkFailed) else None
        if self.last_fault and not self._survives(self.last_fault):
            self.close()
        if answer.cancelled():
            return
        if isinstance(outcome, WorkFailed):
            answer.set_exception(outcome)
        else:
            answer.set_result(outcome)

    def _survives(self, fault: Fault) -> bool:
        # In a simulation, one agent's fault in job code must not cost all the others a new worker.
        return fault.declines or fault == Fault.DATA or (fault == Fault.JOB and bool(self._setup.split))

    def _clean_up(self) -> None:
        self._process.wait()
        shutil.rmtree(self._setup.scratch, ignore_errors=True)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            if not self._output.closed:
                os.killpg(self._process.pid, number)

    def _look(self) -> None:
        self._timer = self._loop.call_later(_WATCH_SECONDS, self._look)
        self._watch.look(self._process.pid, self._is_frozen)
        if trouble := self._trouble():
            self.close(trouble)
        elif self.stepless_seconds > self._give_up_seconds:
            cause = f"its code showed no step for {text.duration(self._give_up_seconds)}, and may loop for ever"
            remedy = "if it is only slow, call self.progress() or raise [agents] stall"
            self._end_call(WorkFailed(Fault.JOB, f"job fault: {cause}; {remedy}"))

    def _trouble(self) -> str | None:
        if (status := self._process.poll()) is not None:
            if status == -signal.SIGKILL:
                return "the worker was killed (SIGKILL), most likely for want of memory"
            return f"the worker died ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
        watch, limit = self._watch, self._memory_limit
        if limit and watch.memory > limit:
            return f"the worker took {text.size(watch.memory)} of memory; the owner allows {text.size(limit)}"
        if watch.lifeless_seconds > self._stall_seconds:
            return f"the worker stalled: no step and no CPU use for {text.duration(self._stall_seconds)}"
        if watch.overrun_seconds > self._stall_seconds:
            return "the worker went on with withdrawn work"
        return None

    def _read_message(self) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self._socket.recv(MAX_MESSAGE_BYTES)
        if not data:
            self._loop.remove_reader(self._socket.fileno())
        elif self.is_busy:
            try:
                self._take(json.loads(data))
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                self.close("the worker sent a message that makes no sense")

    def _take(self, message: Any) -> None:
        if "step" in message:
            self._step = f"step {int(message['step'])} of {int(message['steps'])}"[:60]
        elif "fault" in message:
            reason, private = (_clean(message[key], 2000) for key in ("reason", "private"))
            self._end_call(WorkFailed(Fault(message["fault"]), reason, private))
        else:
            metrics = list(message["metrics"].items())[:MAX_METRICS]
            samples = min(max(int(message["samples"]), 0), 2**53)
            named = {_clean(name, MAX_METRIC_NAME): float(value) for name, value in metrics}
            self._end_call(Report(samples, named, bool(message["state_was_lost"])))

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


def _system_fault(reason: str) -> WorkFailed:
    return WorkFailed(Fault.SYSTEM, f"system fault: {reason}")


def _give_up_seconds(stall_seconds: float, inputs: Mapping[str, Path | bytes]) -> float:
    size = sum(source.stat().st_size for source in inputs.values() if isinstance(source, Path))
    return max(_STALLS_TO_GIVE_UP * stall_seconds, _LEAST_SECONDS_TO_GIVE_UP) * (1 + size / 2**30)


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
