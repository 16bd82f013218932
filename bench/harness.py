"""What every contender's script shares: a private network, its processes, their memory and the result line."""

import argparse
import contextlib
import ctypes
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedge-bench"

_ISOLATED = "FEDGE_BENCH_ISOLATED"
_PR_SET_CHILD_SUBREAPER = 36
_SAMPLE_S = 0.02
_SAMPLES_PER_LISTING = 25  # Listing a tree reads all of /proc; a sample reads one small file per process.


class BenchError(Exception):
    """A run that gave no valid figures."""


@dataclass(frozen=True)
class Case:
    params: int
    clients: int
    rounds: int


def parse_case(description: str | None) -> Case:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--params", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=6)
    case = Case(**vars(parser.parse_args()))
    if case.rounds < 2:
        parser.error("--rounds must be 2 or more: the first round only warms up")
    return case


class Lab:
    """A scratch folder and the processes that run in it. Each prints to NAME.log there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def spawn(self, name: str, *command: object, env: Mapping[str, str] | None = None) -> int:
        """Start a process and return its id."""
        with (self.folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [str(word) for word in command],
                cwd=self.folder,
                env={**self.env, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        return self._processes[name].pid

    def run(self, name: str, *command: object, seconds: float = 90) -> str:
        """Run a command to its end and return what it printed."""
        self.spawn(name, *command)
        self.wait_for(lambda: self._processes[name].poll() == 0, f"{name} to finish", seconds)
        return self.log(name)

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def wait_for(self, condition: Callable[[], object], what: str, seconds: float = 90) -> None:
        """Poll until the condition holds. Give up as soon as any process fails."""
        deadline = time.monotonic() + seconds
        while not condition():
            if failed := [name for name, process in self._processes.items() if process.poll()]:
                raise BenchError(f"{failed[0]} failed while we waited for {what}{self._tails(failed)}")
            if time.monotonic() > deadline:
                raise BenchError(f"waited {seconds:.0f} s for {what}{self._tails(self._processes)}")
            time.sleep(0.1)

    def _tails(self, names: Iterable[str]) -> str:
        return "".join(f"\n--- {name}.log\n{self.log(name)[-1500:]}" for name in names)


@contextlib.contextmanager
def isolated() -> Iterator[Lab]:
    """Give a lab whose only network is loopback, and afterwards end every process that it started.

    This restarts the script in a new namespace, so whatever comes before the call runs twice.
    """
    if _ISOLATED not in os.environ:
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, {**os.environ, _ISOLATED: "1"})
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans stay our descendants.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    CACHE.mkdir(parents=True, exist_ok=True)
    # Not in /tmp, which may be memory, where fsync is free.
    with tempfile.TemporaryDirectory(prefix="run-", dir=CACHE) as folder:
        try:
            yield Lab(Path(folder))
        except BenchError as error:
            sys.exit(f"error: {error}")
        finally:
            _end_descendants()


def _end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def rss_mb(pid: int) -> float:
    """The resident memory of a process and its descendants, in MiB."""
    return _total_mb(_tree(pid))


class PeakMemory:
    """Samples a process and its descendants during a `with` block; `mb` is their highest resident total, in MiB."""

    def __init__(self, pid: int) -> None:
        self.mb = 0.0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample, args=(pid,))

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _sample(self, pid: int) -> None:
        while True:
            tree = _tree(pid)
            for _ in range(_SAMPLES_PER_LISTING):
                self.mb = max(self.mb, _total_mb(tree))
                if self._stop.wait(_SAMPLE_S):
                    return


def _tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _total_mb(processes: Iterable[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 2**20


def report(
    round_ends: Sequence[float], server_peak_mb: float, idle_client_mb: float | None = None, **more: float
) -> None:
    """Print the result line. A round lasts from one end to the next, in seconds, which leaves the first one out."""
    result = {
        "round_s": round(statistics.median(end - start for start, end in itertools.pairwise(round_ends)), 5),
        "server_peak_rss_mb": round(server_peak_mb, 1),
        "idle_client_rss_mb": None if idle_client_mb is None else round(idle_client_mb, 1),
    }
    print(json.dumps(result | more), flush=True)
