"""A real coordinator and real agents on this machine, each a child process. The demo, tests and benchmarks use it."""

import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tomli_w

from fedge.daemon.state import prepare_state_dir
from fedge.errors import FedgeError
from fedge.link import enrol
from fedge.worker.sandbox import landlock_version
from fedge_admin.client import Client
from fedge_agent import config
from fedge_coordinator import installation

COORDINATOR = "coordinator"


class LoopbackFleet:
    def __init__(self, folder: Path, **coordinator_settings: Any) -> None:
        self.folder, self.port = folder, free_port_pair()
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        # It runs the user's own code, so a kernel with no sandbox is no reason to refuse.
        self._policy = {} if landlock_version() else {"sandbox": False}
        settings = {"hosts": ["127.0.0.1"], "port": self.port, **self._policy, **coordinator_settings}
        installation.initialise(folder / COORDINATOR, settings)
        self.profile = folder / COORDINATOR / installation.ADMIN_PROFILE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()

    @cached_property
    def client(self) -> Client:
        return Client(self.profile)

    def start(self, name: str, *arguments: str, environment: Mapping[str, str] | None = None) -> None:
        """Start the coordinator, and wait until it listens, or an agent that has been enrolled."""
        daemon = "fedge_coordinator" if name == COORDINATOR else "fedge_agent"
        command = [sys.executable, "-Pm", daemon, "run", "--state-dir", str(self.folder / name), "--metrics", "off"]
        inherited = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
        with self.log_file(name).open("ab") as log:
            self.processes[name] = subprocess.Popen(
                ["setpriv", "--pdeathsig", "TERM", *command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=inherited | dict(environment or {}),
                start_new_session=True,
            )
        if name == COORDINATOR:
            self.wait_until(lambda: _is_listening(self.port), "the coordinator to start")

    def enrol(self, name: str, datasets: Mapping[str, Path], **settings: Any) -> None:
        token = self.client.call("CreateToken", role="agent", uses=1, ttl_seconds=600)["token"]
        prepare_state_dir(self.folder / name, "agent")
        enrol.join(token, name, self.folder / name / config.IDENTITY_FILE, as_agent=True)
        paths = {key: str(path) for key, path in datasets.items()}
        # They share this machine's cores.
        values = {"threads": 1, **self._policy, **settings, "datasets": paths}
        (self.folder / name / config.FILE_NAME).write_text(tomli_w.dumps(values))

    def wait_until_online(self, *names: str) -> None:
        def online() -> set[str]:
            return {agent["name"] for agent in self.client.call("ListAgents") if agent["state"] == "online"}

        self.wait_until(lambda: online() >= set(names), "the agents to connect")

    def wait_until(self, condition: Callable[[], bool], what: str, seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            for name, process in self.processes.items():
                if (process.poll() or 0) > 0:
                    raise FedgeError(f"{name} stopped: {self.log_file(name).read_text()[-1000:]}")
            if time.monotonic() > deadline:
                raise FedgeError(f"gave up waiting for {what}")
            time.sleep(0.02)

    def log_file(self, name: str) -> Path:
        return self.folder / f"{name}.log"


def free_port_pair() -> int:
    """Below the range that the kernel hands to outgoing connections, so that it stays free across a restart."""
    while True:
        port = random.SystemRandom().randrange(10000, 32000, 2)
        with suppress(OSError), ExitStack() as stack:
            for number in (port, port + 1):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", number))
            return port


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
