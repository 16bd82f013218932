"""`fedge-agent doctor`: each thing that can keep a device from working, with its fix."""

import asyncio
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import grpc

from fedge import text
from fedge.link.channel import client_options, credentials
from fedge.link.diagnose import diagnose
from fedge.link.identity import BACKDATE_SECONDS, Identity
from fedge.link.obstacles import OF_THE_NETWORK, Obstacle, Unreachable
from fedge.settings.runners import NETWORK_RUNNER
from fedge.v1.fleet_pb2 import PingRequest
from fedge.v1.fleet_pb2_grpc import FleetServiceStub
from fedge.worker.process import Worker
from fedge.worker.sandbox import confines_sockets, landlock_version
from fedge.worker_messages import Request, Setup, WorkFailed
from fedge_agent.config import Config
from fedge_agent.limits import hottest

_LOW_DISK_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    detail: str


def examine(state_dir: Path, config: Config, identity: Identity) -> Iterator[Finding]:
    addresses = config.coordinator or identity.addresses
    problems = {address: diagnose(address, identity.roots, config.proxy) for address in addresses}
    is_served = None in problems.values()
    for address, problem in problems.items():
        if problem:
            yield _obstacle(address, problem, is_served)
        else:
            yield from _link(address, identity, config.proxy)
    if not config.datasets:
        yield Finding("datasets", False, 'there are none; add NAME = "/path" under [datasets] in agent.toml')
    for name, path in config.datasets.items():
        yield _dataset(name, path)
    for dataset, inputs in config.remote.items():
        yield from (_remote(f"{dataset}.{name}", path) for name, path in inputs.items())
    free = shutil.disk_usage(state_dir).free
    fix = "" if free >= _LOW_DISK_BYTES else "; free some, as a job needs twice its model's size"
    yield Finding("disk", not fix, f"{text.size(free)} free in {state_dir}{fix}")
    yield _sandbox(config)
    yield asyncio.run(_worker(config))
    if config.max_temperature and hottest() is None:
        yield Finding("temperature", False, "no sensor was found, so max_temperature has no effect; remove it")


def _obstacle(address: str, problem: Unreachable, is_served: bool) -> Finding:
    if is_served and problem.code == Obstacle.CONNECTION_REFUSED:
        return Finding("address", True, f"cannot reach the coordinator at {address}, as is right if it is a standby")
    check = "address" if problem.code in OF_THE_NETWORK else "clock" if problem.code == Obstacle.CLOCK else "tls"
    return Finding(check, False, str(problem))


def _link(address: str, identity: Identity, proxy: str | None) -> Iterator[Finding]:
    yield Finding("address", True, f"{address} answers")
    expiry = text.timestamp(identity.subject.expires)
    with grpc.secure_channel(address, credentials(identity), client_options(address, proxy)) as channel:
        try:
            skew = time.time() - FleetServiceStub(channel).Ping(PingRequest(), timeout=15).time
        except grpc.RpcError as error:
            refusal = f"the coordinator refuses this certificate (its expiry: {expiry}); `fedge-agent run` renews it"
            yield Finding(
                "tls", False, refusal if error.code() == grpc.StatusCode.UNAVAILABLE else error.details() or ""
            )
            return
    yield Finding("tls", True, f"accepted as {identity.subject.name}, until {expiry}")
    fix = "" if abs(skew) < BACKDATE_SECONDS else "; clock fault: synchronise it (timedatectl set-ntp true)"
    yield Finding("clock", not fix, f"{text.duration(abs(skew))} {'ahead' if skew > 0 else 'behind'}{fix}")


def _dataset(name: str, path: Path) -> Finding:
    if not os.access(path, os.F_OK):
        return Finding("datasets", False, f"{name}: {path} does not exist for this user; correct it in agent.toml")
    if not os.access(path, os.R_OK | (os.X_OK if path.is_dir() else 0)):
        return Finding("datasets", False, f"{name}: this user cannot read {path}; grant it with chmod or setfacl")
    if path.is_dir() and not any(path.iterdir()):
        return Finding("datasets", False, f"{name}: {path} is empty; is its disk mounted?")
    return Finding("datasets", True, f"{name}: {path}")


def _remote(name: str, path: Path) -> Finding:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(5)
        try:
            connection.connect(str(path))
        except PermissionError:
            return Finding("remote", False, f"{name}: this user may not connect to {path}; grant it write access")
        except OSError:
            return Finding("remote", False, f"{name}: nothing answers on {path}; start its provider")
    return Finding("remote", True, f"{name}: {path}")


def _sandbox(config: Config) -> Finding:
    if not config.sandbox:
        return Finding("sandbox", True, "off, as agent.toml says: job code can do all that this user can")
    if config.confines:
        limit = "" if confines_sockets() else "; on this kernel job code can reach any Unix socket that this user can"
        return Finding("sandbox", True, f"Landlock version {landlock_version()} and seccomp{limit}")
    fix = "add landlock to the kernel's lsm= boot option, or use `fedge-agent approve`"
    return Finding("sandbox", False, f"this kernel has no Landlock, so only built-in and approved code runs; {fix}")


async def _worker(config: Config) -> Finding:
    """Start a worker as a job would, sandbox and all, and have it compute on its device."""
    printed: list[str] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        readable = list(map(str, config.sandbox_readable))
        setup = Setup(
            folder,
            f"{folder}/scratch",
            device=config.device,
            sandboxed=config.confines,
            also_readable=readable,
            runner=NETWORK_RUNNER.location,
        )
        worker, answer = Worker(setup, printed.append, config.memory), Path(folder, "answer")
        try:
            await worker.call(Request("probe"), {}, {"result": answer}, stall_seconds=60)
        except WorkFailed as error:
            fix = "install a torch built for this device, or set `device` in agent.toml"
            return Finding("cuda", False, "; ".join([error.in_full, *printed[-1:], fix]))
        finally:
            worker.close()
        return Finding("cuda", True, answer.read_text())
