"""A fleet that is driven only through the three commands, so that any build of fedge can run any part of it."""

import json
import os
import socket
import subprocess
import sys

from safetensors.numpy import load_file

from fedge.worker.sandbox import landlock_version
from fedge_admin.loopback import free_port_pair
from support.commands import eventually

COORDINATOR = "coordinator"
_PACKAGES = {"fedge": "fedge_admin", "fedge-agent": "fedge_agent", "fedge-coordinator": "fedge_coordinator"}
_PREDICT = """
import sys, numpy, fedge
name, folder, size = sys.argv[1:]
print(fedge.Predictor(name, state_dir=folder).predict(numpy.zeros((1, int(size)), "float32")).item())
"""


class FleetByCommands:
    """`build` is the environment that picks the code for whatever is run from then on. Today's needs none."""

    def __init__(self, folder, build=None):
        self.folder, self.build, self.port, self.processes = folder, build or {}, free_port_pair(), {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()
        logs = {path.stem: path.read_text() for path in self.folder.glob("*.log")}
        for name, log in logs.items():
            print(f"--- {name}\n{log[-3000:]}")
        assert not any("Traceback" in log for log in logs.values())

    def python(self, *arguments):
        command = [sys.executable, "-P", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | self.build, timeout=200)
        assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
        return done.stdout

    def run(self, command, *arguments):
        return self.python("-m", _PACKAGES[command], *arguments)

    def coordinator(self, *arguments):
        return self.run("fedge-coordinator", *arguments, "--state-dir", self.folder / COORDINATOR)

    def fedge(self, *arguments):
        profile = self.folder / COORDINATOR / "admin.toml"
        return json.loads(self.run("fedge", *arguments, "--json", "--profile", profile))

    def init(self, *options):
        self.coordinator("init", "--host", "127.0.0.1", "--port", self.port, *options)
        self._configure(self.folder / COORDINATOR / "coordinator.toml")

    def join(self, name, data):
        options = ("--state-dir", self.folder / name, "--name", name, "--dataset", f"data={data}")
        self.run("fedge-agent", "join", self.fedge("token", "create")["token"], *options)
        self._configure(self.folder / name / "agent.toml", "threads = 1\n")

    def start(self, *names):
        for name in names:
            package = _PACKAGES["fedge-coordinator" if name == COORDINATOR else "fedge-agent"]
            command = [sys.executable, "-Pm", package, "run", "--state-dir", self.folder / name, "--metrics", "off"]
            with (self.folder / f"{name}.log").open("ab") as log:
                self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | self.build)
            if name == COORDINATOR:
                eventually(self._is_listening)

    def stop(self, *names):
        for name in names:
            self.processes[name].terminate()
            assert self.processes.pop(name).wait(30) == 0

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def until(self, job, condition):
        """The job, once `condition` holds of it. It fails at once if the job ends first."""
        view = {}

        def is_settled():
            view.update(self.fedge("job", "show", job))
            print(f"{view['state']}: {view['reason']}")
            return condition(view) or view["state"] in ("completed", "failed", "aborted")

        eventually(is_settled, 120)
        assert condition(view), view["reason"]
        return view

    def weights(self, job, which="last"):
        self.fedge("model", "export", job, "--round", which, "-o", path := self.folder / "exported.safetensors")
        return load_file(path)

    def prediction(self, device, model, size):
        """What an application on that device gets for zeros."""
        return float(self.python("-c", _PREDICT, model, self.folder / device, size))

    def _is_listening(self):
        assert self.processes[COORDINATOR].poll() is None, self.log(COORDINATOR)
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _configure(self, path, lines=""):
        path.write_text(lines + ("" if landlock_version() else "sandbox = false\n") + path.read_text())
