"""The pool on a Ray cluster. Each slot is an actor that keeps the usual worker on its node."""

import asyncio
import logging
import math
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.worker_messages import Fault, Report, Request, Setup, WorkFailed
from fedge_admin.simulation.options import Options
from fedge_admin.simulation.pool import LocalSlot, SlotLost, WorkerSlot

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError:
    raise BadInput("--ray needs Ray: pip install 'fedge[ray]'") from None

_START_SECONDS = 120
_CLOSE_SECONDS = 5


def ray_slots(
    setup: Setup, stall_seconds: float, options: Options, useful: int, folder: Path, say: Callable[[str], None]
) -> list[WorkerSlot]:
    """What `setup` names inside `folder` is sent to the nodes. Any other path must be the same on all of them."""
    assert options.ray and setup.dataset
    _connect(options.ray)
    if not (places := _places(options)[: options.workers or useful]):
        lacking = "a GPU" if options.device.startswith("cuda") else f"{options.threads} CPUs"
        raise FedgeError(f"no node of the Ray cluster has {lacking}")
    roots = [root for root in map(Path, (setup.job_folder, setup.dataset)) if root.is_relative_to(folder)]
    sent = [path for root in roots for path in root.rglob("*") if path.is_file()]
    files = ray.put({path.relative_to(folder): path.read_bytes() for path in sent})
    slots: list[WorkerSlot] = []
    for node, gpus in places:
        placed = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        host = ray.remote(Host).options(num_cpus=options.threads, num_gpus=gpus, scheduling_strategy=placed).remote()
        # Ray shows each actor its own GPU alone.
        started = host.start.remote(replace(setup, device="cuda" if gpus else "cpu"), stall_seconds, folder, files)
        slots.append(RaySlot(host, started, node["NodeManagerAddress"], say))
    return slots


def _connect(address: str) -> None:
    try:
        # Ray itself would go on trying a wrong address for minutes.
        if ":" in address:
            host, _, port = address.removeprefix("ray://").rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, ignore_reinit_error=True, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        raise FedgeError(f"cannot join the Ray cluster at {address}: {error}; check it with `ray status`") from None


def _places(options: Options) -> list[tuple[Mapping[str, Any], float]]:
    """A node and a share of a GPU for each worker that fits, taking the nodes in turn."""
    by_node = []
    for node in (node for node in ray.nodes() if node["Alive"]):
        workers = int(node["Resources"].get("CPU", 0)) // options.threads
        gpus = 0 if options.device == "cpu" else node["Resources"].get("GPU", 0)
        if workers and (gpus or not options.device.startswith("cuda")):
            share = math.floor(1000 / math.ceil(workers / gpus)) / 1000 if gpus else 0
            by_node.append([(node, share)] * workers)
    return [place for place in chain.from_iterable(zip_longest(*by_node)) if place]


class RaySlot:
    def __init__(self, host: Any, started: Any, node: str, say: Callable[[str], None]) -> None:
        self._host, self._started, self._node, self._say = host, started, node, say
        # The host keeps its last inputs, so a round's model crosses the network once for each worker.
        self._has: set[str] = set()

    async def call(self, request: Request, inputs: Mapping[str, Blob], outputs: Mapping[str, Path]) -> Report:
        digests = {name: blob.digest for name, blob in inputs.items()}
        new = {blob.digest: blob.read() for blob in inputs.values() if blob.digest not in self._has}
        try:
            if self._started and (problem := await asyncio.wait_for(self._started, _START_SECONDS)):
                raise WorkFailed(Fault.UNFIT, f"on the Ray node {self._node}: {problem}")
            self._started, self._has = None, set(digests.values())
            outcome, written, printed = await self._host.call.remote(request, digests, new, list(outputs))
        except TimeoutError:
            raise SlotLost(f"the Ray node {self._node} had no room for a worker") from None
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2][:200]
            raise SlotLost(f"a worker on the Ray node {self._node} was lost ({cause})") from None
        for line in printed:
            self._say(line)
        if not isinstance(outcome, Report):
            raise WorkFailed(*outcome)
        for name, path in outputs.items():
            path.write_bytes(written[name])
        return outcome

    def close(self) -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(self._host.close.remote(), timeout=_CLOSE_SECONDS)
        ray.kill(self._host)


class Host:
    """The actor."""

    async def start(self, setup: Setup, stall_seconds: float, origin: Path, files: Mapping[Path, bytes]) -> str | None:
        """Why it cannot work here, if it cannot."""
        self._folder, self._printed = Path(tempfile.mkdtemp(prefix="fedge-simulate-")), list[str]()
        (self._folder / "inputs").mkdir()
        for name, data in files.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(data)

        def here(path: str | None) -> str:
            return str(path).replace(str(origin), str(self._folder), 1)

        setup = replace(
            setup, job_folder=here(setup.job_folder), dataset=here(setup.dataset), scratch=here(setup.scratch)
        )
        self._slot = LocalSlot(setup, stall_seconds, self._printed.append)
        if not Path(str(setup.dataset)).exists():
            return f"{setup.dataset} does not exist; every node needs the dataset at that path"
        return None

    async def call(
        self, request: Request, digests: Mapping[str, str], new: Mapping[str, bytes], output_names: list[str]
    ) -> tuple[Report | tuple[Fault, str, str], dict[str, bytes], list[str]]:
        held = self._folder / "inputs"
        for path in held.iterdir():
            if path.name not in digests.values():
                path.unlink()
        for digest, data in new.items():
            (held / digest).write_bytes(data)
        inputs = {name: Blob(digest, (held / digest).stat().st_size, held / digest) for name, digest in digests.items()}
        outputs = {name: self._folder / f"output-{name}" for name in output_names}
        outcome: Report | tuple[Fault, str, str]
        try:
            outcome = await self._slot.call(request, inputs, outputs)
            written = {name: path.read_bytes() for name, path in outputs.items()}
        except WorkFailed as error:
            outcome, written = (error.fault, str(error), error.private), {}
        printed, self._printed[:] = self._printed[:], []
        return outcome, written, printed

    async def close(self) -> None:
        self._slot.close()
        shutil.rmtree(self._folder, ignore_errors=True)
