"""Every feature, through its command or API, on a small input and on one ten times as large.

CPU seconds are those of the commands, daemons and workers together. Exits 1 where they grow faster than the input.
"""

import argparse
import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import psutil
import tomli_w

import width_inputs as inputs
from fedge.method_names import METHODS
from fedge_admin.job_files import read_job
from fedge_admin.loopback import COORDINATOR, LoopbackFleet
from harness import BenchError, isolated

# Beyond tenfold, since the larger input may no longer fit in the processor's caches.
MOST_GROWTH = 15
AGENTS = ("a", "b", "c")
ENDLESS = 10_000
# What is timed, and its wall and CPU seconds.
Timings = Iterator[tuple[str, np.ndarray]]


def clocks() -> np.ndarray:
    """Wall seconds, and the CPU seconds of all descendants, those that have ended included."""
    me, cpu = psutil.Process(), 0.0
    for process in [me, *me.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu += sum(process.cpu_times()[2 if process is me else 0 : 4])
    return np.array([time.monotonic(), cpu])


def a_round(finished: Iterable[int]) -> np.ndarray:
    """The mean after the first, over two or more rounds and half a second. `finished` counts them as they end."""
    first = None
    for number in filter(None, finished):
        if first is None:
            first, started = number, clocks()
        elif number >= first + 2 and time.monotonic() > started[0] + 0.5:
            return (clocks() - started) / (number - first)
    raise BenchError("the job ended early")


class Bench:
    """One fleet for all cases. Each case is a method that takes its input's size."""

    def __init__(self, fleet: LoopbackFleet) -> None:
        self.fleet, self._numbers = fleet, itertools.count()
        self.data = self.folder()
        inputs.numbers(self.data, 10)
        fleet.start(COORDINATOR)
        for name in AGENTS:
            fleet.enrol(name, {"data": self.data}, labels={"runs": "yes"})
            fleet.start(name)
        fleet.wait_until_online(*AGENTS)

    def folder(self) -> Path:
        (path := self.fleet.folder / f"n{next(self._numbers)}").mkdir()
        return path

    def job(self, task: str, size: int = 0, **tables: object) -> Path:
        folder = self.folder()
        if size:
            shutil.copy(Path(__file__).with_name("width_tasks.py"), folder)
            task, tables = f"width_tasks:{task}", {"params": {"size": size}, **tables}
        job = {"name": folder.name, "task": task, "dataset": "data", "rounds": ENDLESS, "agents": {"min": len(AGENTS)}}
        (folder / "job.toml").write_text(tomli_w.dumps(job | tables))
        return folder

    def command(self, line: str) -> list[str]:
        program, *words = line.split()
        profile = ["--profile", str(self.fleet.profile)] if program == "fedge" else []
        return [str(Path(sys.executable).with_name(program)), *profile, *words]

    def run(self, line: str) -> np.ndarray:
        started = clocks()
        done = subprocess.run(self.command(line), cwd=self.fleet.folder, capture_output=True, text=True)
        if done.returncode:
            raise BenchError(f"{line} failed:\n{done.stdout[-1000:]}{done.stderr[-1000:]}")
        return clocks() - started

    def commands(self, members: int) -> Timings:
        for _ in range(members):
            self.fleet.enrol(f"m{next(self._numbers)}", {})
            token = self.fleet.client.call("CreateToken", role="agent", uses=1, ttl_seconds=600)["token"]
        yield "join", self.run(f"fedge-agent join {token} --state-dir joined{members} --name joined{members}")
        for words in ("--help", "agent list", "token list", "token create", "person list", "audit", "renew"):
            yield words, self.run(f"fedge {words}")
        yield "new", self.run(f"fedge new new{members}")
        for word in ("status", "doctor"):
            yield word, self.run(f"fedge-agent {word} --state-dir a")
        yield "init", self.run(f"fedge-coordinator init --state-dir init{members} --host 127.0.0.1")
        yield "backup", self.run(f"fedge-coordinator backup backup{members} --state-dir {COORDINATOR}")

    def on_the_fleet(self, size: int, task: str = "Mlp", **tables: object) -> Timings:
        yield "a round", self._fleet_round(self.job(task, size, **tables))

    def trees(self, size: int, write: Callable[..., dict]) -> Timings:
        job = self.job("table", params=write(self.data, size), method={"name": "trees"})
        yield "a round", self._fleet_round(job)

    def _fleet_round(self, folder: Path) -> np.ndarray:
        client, files = self.fleet.client, read_job(folder)
        job = client.submit(files.bundle, files.weights)["id"]
        try:
            seconds = a_round(view["round"] for view in client.watch(job))
        except BenchError as error:
            raise BenchError(f"{error}: {client.call('ShowJob', job=job)['reason']}") from None
        client.call("AbortJob", job=job)
        self._let_workers_end()
        return seconds

    def _let_workers_end(self) -> None:
        daemons = [psutil.Process(process.pid) for process in self.fleet.processes.values()]
        self.fleet.wait_until(lambda: not any(each.children() for each in daemons), "the workers to end")

    def simulated(self, size: int, method: str) -> Timings:
        """In the simulator, where five agents start as fast as one."""
        job = self.job("Mlp", size, method={"name": method}, evaluate={"every": 0})
        command = self.command(f"fedge simulate {job} --dataset data={self.data} --agents 5 --workers 1")
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                seconds = a_round(
                    int(found[1]) for line in process.stderr if (found := re.match(r"round (\d+)/", line))
                )
            except BenchError as error:
                raise BenchError(f"{error}: {process.stdout.readline()}") from None
            finally:
                process.terminate()
                process.communicate()
        yield "a round", seconds

    def checked(self, size: int, task: str, write: Callable[..., dict]) -> Timings:
        """Reading the data, one epoch, an evaluation and an export."""
        job = self.job(task, params=write(data := self.folder(), size), train={"batch_size": 128})
        yield "check", self.run(f"fedge check {job} --dataset data={data}")

    def model(self, size: int) -> Timings:
        job = self.job("Mlp", size, rounds=1).name
        yield "submit, to round 1", self.run(f"fedge job submit {job} --wait")
        self._let_workers_end()
        yield "export safetensors", self.run(f"fedge model export {job} -o {job}.safetensors")
        yield "export int8 ONNX", self.run(f"fedge model export {job} -o {job}.onnx --int8")
        yield "promote --wait", self.run(f"fedge model promote {job} --select runs=yes --wait")
        self._let_workers_end()

    def predict(self, rows: int) -> Timings:
        inputs.numbers(data := self.folder(), rows)
        yield "a table", self.run(f"fedge-agent predict {self._forest()} {data}/train.csv")

    @cache  # noqa: B019
    def _forest(self) -> str:
        job = self.job("table", params=inputs.numbers(self.data, 2000), method={"name": "trees"}, rounds=20).name
        self.run(f"fedge job submit {job} --wait")
        self.run(f"fedge model export {job} -o {job}.onnx")
        return f"{job}.onnx"

    def history(self, rounds: int) -> Timings:
        """Of trees, whose workers start quickly and so hide little."""
        job = self.job("table", params=inputs.numbers(self.data, 200), method={"name": "trees"}, rounds=1).name
        self.run(f"fedge job submit {job} --wait")
        inputs.lengthen(
            self.fleet.folder / COORDINATOR / "fedge.db", self.fleet.client.call("ShowJob", job=job)["id"], rounds
        )
        self._let_workers_end()
        for words in ("job show {}", "job show {} --json", "job report {}", "job logs {} -f", "job list", "model list"):
            yield words.replace(" {}", ""), self.run(f"fedge {words.format(job)}")
        yield "model promote", self.run(f"fedge model promote {job} --select runs=no")
        resumed = self.run(f"fedge job resume {job} --rounds {rounds + 1}")
        yield "job resume, watch", resumed + self.run(f"fedge job watch {job}")
        self._let_workers_end()


def _case(small: int, unit: str, measure: Callable[..., Timings], **options: object) -> tuple:
    return small, unit, partial(measure, **options)


_rounds = partial(_case, 200_000, "parameters")
CASES = {
    "commands": _case(10, "members", Bench.commands),
    **{name: _rounds(Bench.simulated, method=name) for name in METHODS if name != "trees"},
    **{name: _rounds(Bench.on_the_fleet, transfer={"compression": name}) for name in ("auto", "float16", "fedpaq")},
    "secure": _rounds(Bench.on_the_fleet, privacy={"secure_aggregation": True}),
    "differential": _rounds(Bench.on_the_fleet, task="Huge", privacy={"noise": 0.01}),
    "tiny-tensors": _case(200, "tensors", Bench.on_the_fleet, task="Tiny"),
    "huge-tensor": _case(2_000_000, "values", Bench.on_the_fleet, task="Huge"),
    "wide-trees": _case(50, "columns", Bench.trees, write=inputs.wide),
    "categorical-trees": _case(10_000, "rows", Bench.trees, write=inputs.categories),
    "images": _case(300, "files", Bench.checked, task="images", write=inputs.images),
    "reid": _case(30, "people", Bench.checked, task="reid", write=inputs.people),
    "table": _case(10_000, "rows", Bench.checked, task="table", write=inputs.numbers),
    "streams": _case(10_000, "rows", Bench.checked, task="streams", write=inputs.recordings),
    "model": _case(500_000, "parameters", Bench.model),
    "predict": _case(10_000, "rows", Bench.predict),
    "history": _case(1000, "rounds", Bench.history),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="CASE", help=", ".join(CASES))
    chosen, too_steep = parser.parse_args().only, []
    os.environ["GRPC_VERBOSITY"] = "NONE"
    with isolated() as lab, LoopbackFleet(lab.folder) as fleet:
        bench = Bench(fleet)
        print(f"{'':32}{'small input':>21}{'wall s':>16}{'x':>6}{'CPU s':>16}{'x':>6}")
        for name in chosen:
            size, unit, case = CASES[name]
            for (what, small), (_, large) in zip(list(case(bench, size)), list(case(bench, 10 * size)), strict=True):
                figures = "".join(f"{a:8.3f}{b:8.3f}{b / a:6.1f}" for a, b in zip(small, large, strict=True))
                print(f"{f'{name}: {what}':32}{size:>10,} {unit:10}{figures}", flush=True)
                too_steep += [f"{name}: {what}"] * bool(large[1] > MOST_GROWTH * small[1])
    sys.exit(f"grew faster than the input: {', '.join(too_steep)}" if too_steep else 0)


if __name__ == "__main__":
    main()
