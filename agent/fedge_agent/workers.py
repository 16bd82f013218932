"""Warm workers, one for each job. Ending one gives the device its RAM and GPU back."""

import json
import secrets
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedge.worker.process import Worker
from fedge.worker.sandbox import admitted
from fedge.worker_messages import REMOTE_INPUTS, Fault, Setup
from fedge_agent import metrics
from fedge_agent.config import Config
from fedge_agent.job_folder import Code

_GAVE_WAY = "the worker showed no step, and gave way to other work, since the owner's `memory` allows one worker"


@dataclass
class _Warm:
    worker: Worker
    config: Config
    # The sandbox admits a socket by its inode, which is new once its provider has restarted.
    sockets: list[int]
    used_at: float
    setup: Setup
    # It admits the dataset likewise, which may be why a worker cannot read it.
    dataset_files: set[tuple[int, int]]

    def suits(self, config: Config, sockets: list[int]) -> bool:
        if self.worker.last_fault == Fault.DATA and _dataset_files(self.setup) != self.dataset_files:
            return False
        return self.worker.is_alive and self.config is config and self.sockets == sockets


class Workers:
    def __init__(self, state_dir: Path, agent: str, on_output: Callable[[str, str], None]) -> None:
        self._state_dir, self._agent, self._on_output = state_dir, agent, on_output
        # The least recently used comes first.
        self._warm: dict[str, _Warm] = {}
        shutil.rmtree(state_dir / "scratch", ignore_errors=True)
        metrics.WORKERS.set_function(lambda: len(self._warm))

    def get(
        self, job_id: str, code: Code, config: Config, runner: str | None = None, readable: Sequence[Path] = ()
    ) -> Worker:
        """The trial of a model has a `runner` of its own, which must read the model's folders."""
        warm, remote = self._warm.get(job_id), config.remote.get(code.dataset, {})
        sockets = list(map(_inode, remote.values()))
        if not warm or not warm.suits(config, sockets):
            self.end(job_id)
            self._make_room(config)
            setup = replace(self._setup(code, config, readable), runner=runner)
            if remote:
                Path(setup.scratch).mkdir(parents=True)
                Path(setup.scratch, REMOTE_INPUTS).write_text(json.dumps(remote, default=str))
            dataset_files = _dataset_files(setup)
            worker = Worker(setup, lambda line: self._on_output(job_id, line), config.memory)
            warm = _Warm(worker, config, sockets, 0, setup, dataset_files)
        self._warm.pop(job_id, None)
        self._warm[job_id], warm.used_at = warm, time.monotonic()
        return warm.worker

    def tend(self, config: Config, too_hot: bool, end_idle_now: bool) -> None:
        """Hold busy workers still while the device is too hot, and end those that have been idle for long."""
        for job_id, warm in list(self._warm.items()):
            warm.worker.freeze(too_hot and warm.worker.is_busy)
            if warm.worker.is_busy and not (end_idle_now and warm.worker.is_withdrawn):
                warm.used_at = time.monotonic()
            elif end_idle_now or not warm.worker.is_alive or time.monotonic() - warm.used_at > config.worker_idle:
                self.end(job_id)

    def end(self, job_id: str) -> None:
        if warm := self._warm.pop(job_id, None):
            warm.worker.close()

    def _make_room(self, config: Config) -> None:
        """The caller has the turn, so a worker that is busy is either stalled or leaving withdrawn work."""
        if config.memory:
            # That limit is for all job code on the device, so only one worker may hold it.
            while self._warm:
                self._warm.popitem()[1].worker.close(_GAVE_WAY)
        idle = [job_id for job_id, warm in self._warm.items() if not warm.worker.is_busy]
        while len(idle) >= config.warm_workers:
            self.end(idle.pop(0))

    def _setup(self, code: Code, config: Config, readable: Sequence[Path]) -> Setup:
        dataset = config.datasets.get(code.dataset)
        others = [path for path in config.datasets.values() if not dataset or path.resolve() != dataset.resolve()]
        sockets = [path for path in config.remote.get(code.dataset, {}).values() if _inode(path)]
        return Setup(
            job_folder=str(code.folder),
            scratch=str(self._state_dir / "scratch" / secrets.token_hex(4)),
            agent=self._agent,
            dataset=str(dataset) if dataset else None,
            device=config.device,
            threads=config.threads,
            sandboxed=config.confines,
            also_readable=list(map(str, (*config.sandbox_readable, *sockets, *readable))),
            hidden=list(map(str, (self._state_dir, *others))),
        )


def _dataset_files(setup: Setup) -> set[tuple[int, int]]:
    return admitted(setup.dataset, setup.hidden) if setup.sandboxed and setup.dataset else set()


def _inode(socket: Path) -> int:
    """0 where there is no socket."""
    with suppress(OSError):
        return socket.stat().st_ino if socket.is_socket() else 0
    return 0
