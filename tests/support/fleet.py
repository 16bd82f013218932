"""Real daemons on loopback, with the verbs that tests need."""

import itertools
import json
import os
import signal
import tomllib

import psutil
import tomli_w
from safetensors.numpy import load_file

from fedge_admin.client import ENDED
from fedge_admin.job_files import read_job
from fedge_admin.loopback import LoopbackFleet
from support.commands import eventually, run
from support.jobs import write_job, write_site

_numbers = itertools.count(1)


class Fleet(LoopbackFleet):
    def __exit__(self, *error):
        for process in self.processes.values():
            process.send_signal(signal.SIGCONT)
        super().__exit__(*error)
        # pytest shows this if the test failed. A script shows it always, so only then.
        for name in self.processes if error[0] or "PYTEST_CURRENT_TEST" in os.environ else ():
            print(f"--- {name}\n{self.log(name)[-3000:]}")
        for name in self.processes:
            assert "/fedge_agent/" not in self.log(name) and "/fedge_coordinator/" not in self.log(name), (
                f"{name} logged a traceback of its own"
            )

    def add_agents(self, *names, **settings):
        """Each has the dataset "data" in `self.data(name)`."""
        for name in names:
            self.enrol(name, {"data": self.site(name)}, **settings)
            self.start(name)
        self.wait_until_online(*names)

    def data(self, name):
        return self.folder / "data" / name

    def site(self, name, **site):
        return write_site(self.data(name), **site)

    def fedge(self, *arguments, **options):
        return run("fedge", *arguments, env={"FEDGE_PROFILE": str(self.profile)}, **options)

    def json(self, *arguments, **options):
        return json.loads(self.fedge(*arguments, "--json", **options).stdout)

    def submit(self, *code, **settings):
        """Submit `write_job(...)`, and return the job's id."""
        files = read_job(write_job(self.folder / f"job-{next(_numbers)}", *code, **settings))
        return self.client.submit(files.bundle, files.weights)["id"]

    def show(self, job):
        return self.client.call("ShowJob", job=job)

    def until(self, job, condition, seconds=90):
        """The job, once `condition` holds of it. It fails at once if the job ends first."""

        def settled():
            view = self.show(job)
            return (condition(view) or view["state"] in ENDED) and view

        view = eventually(settled, seconds)
        assert condition(view), f"{view['state']}: {view['reason']}"
        return view

    def until_reason(self, job, words, seconds=90):
        return self.until(job, lambda view: words in view["reason"], seconds)

    def finish(self, job, state="completed", seconds=120):
        return self.until(job, lambda view: view["state"] == state, seconds)

    def weights(self, job, which="last"):
        path = self.folder / f"export-{next(_numbers)}.safetensors"
        self.client.export(job, "safetensors", str(which), path)
        return load_file(path)

    def agents(self):
        return {agent["name"]: agent for agent in self.client.call("ListAgents")}

    def log(self, name):
        return self.log_file(name).read_text()

    def workers(self, name):
        children = psutil.Process(self.processes[name].pid).children()
        return [child for child in children if _is_worker(child)]

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def stop(self, name):
        self.processes[name].terminate()
        return self.processes[name].wait(20)

    def restart(self, name):
        self.kill(name)
        self.start(name)

    def configure(self, name, **settings):
        """Change a daemon's settings (None removes one), and have it reload them if it is running."""
        path = self.folder / name / ("coordinator.toml" if name == "coordinator" else "agent.toml")
        values = tomllib.loads(path.read_text()) | settings
        path.write_text(tomli_w.dumps({key: value for key, value in values.items() if value is not None}))
        if name in self.processes:
            self.processes[name].send_signal(signal.SIGHUP)


def _is_worker(process):
    try:
        return "fedge.worker.main" in process.cmdline()
    except psutil.Error:
        return False
