"""The README's fleet from an installed wheel, on three network namespaces, with a newcomer's mistakes on the way."""

import json
import os
import shutil
import signal
import subprocess
import sysconfig

import numpy as np
import pytest

from support.commands import eventually
from support.installs import call, make_environment, pip

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="network namespaces need root and iproute2"),
]

ADDRESSES = {"hub": "10.77.0.1", "a": "10.77.0.2", "b": "10.77.0.3"}
# What the user had before, and the task that brings it over.
SCRIPT = """\
import numpy as np
from torch import nn
from torch.utils.data import Dataset

class Sensors(Dataset):
    def __init__(self, file):
        self.rows = np.loadtxt(file, delimiter=",")
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return self.rows[index, :-1].astype("float32"), int(self.rows[index, -1])

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)
    def forward(self, x):
        return self.layer(x)
"""
TASK = """\
import fedge
from train import Net, Sensors

class Digits(fedge.Task):
    def model(self):
        return Net()
    def dataset(self, path, split):
        return Sensors(path / "rows.csv")
"""


class Machines:
    """Each has a namespace and a home of its own. They share the working folder."""

    def __init__(self, folder, environment):
        self.folder, self._bin, self.daemons = folder, environment / "bin", {}

    def namespace(self, machine):
        return f"fedge-newcomer-{os.getpid()}-{machine}"

    def start(self, machine, line, **options):
        name, *arguments = line.split()
        settings = {"HOME": str(self.folder / machine), "PATH": os.environ["PATH"]}
        settings |= {"FEDGE_PROFILE": "coordinator/admin.toml"}
        command = ["ip", "netns", "exec", self.namespace(machine), self._bin / name, *arguments]
        return subprocess.Popen(command, cwd=self.folder, env=settings, text=True, **options)

    def run(self, machine, line, status=0):
        process = self.start(machine, line, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, errors = process.communicate()
        assert process.returncode == status and "Traceback" not in errors, f"{line}\n{out}\n{errors}"
        return out or errors


@pytest.fixture
def machines(tmp_path, wheel):
    environment = make_environment(tmp_path / "venv", sysconfig.get_path("purelib"))
    pip("install", "--ignore-installed", "--no-deps", wheel, environment=environment)
    assert call(environment / "bin/python", "-c", "import fedge; print(fedge.__file__)").startswith(str(environment))
    made = Machines(tmp_path, environment)
    hub = made.namespace("hub")
    try:
        for machine, address in ADDRESSES.items():
            call("ip", "netns", "add", own := made.namespace(machine))
            steps = [f"{hub} link add eth0 type bridge"]
            if machine != "hub":
                steps = [f"{hub} link add to-{machine} type veth peer name eth0 netns {own}"]
                steps += [f"{hub} link set to-{machine} master eth0 up"]
            steps += [f"{own} address add {address}/24 dev eth0", f"{own} link set eth0 up", f"{own} link set lo up"]
            for step in steps:
                call("ip", "-n", *step.split())
        yield made
    finally:
        for daemon in made.daemons.values():
            daemon.kill()
            daemon.wait()
        for machine in ADDRESSES:
            subprocess.run(["ip", "netns", "delete", made.namespace(machine)], check=False)


def test_from_a_script_to_predictions_on_two_devices(machines, tmp_path):
    run, daemons, random = machines.run, machines.daemons, np.random.default_rng(0)
    for name, width in (("wide", 5), ("data-a", 4), ("data-b", 4)):
        (tmp_path / name).mkdir()
        inputs = random.normal(size=(200, width))
        np.savetxt(tmp_path / name / "rows.csv", np.c_[inputs, inputs[:, 0] > 0], delimiter=",")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/train.py").write_text(SCRIPT)
    run("hub", "fedge new mine")
    (tmp_path / "mine/task.py").write_text(TASK)

    run("hub", f"fedge-coordinator init --state-dir coordinator --host {ADDRESSES['hub']}")
    daemons["hub"] = machines.start("hub", "fedge-coordinator run --state-dir coordinator")
    (tmp_path / "token").write_text(run("hub", "fedge token create --uses 2"))
    run("hub", "fedge job submit mine")
    eventually(lambda: "no agent is online: start `fedge-agent run`" in run("hub", "fedge job show mine"))

    assert "does not exist" in run("a", "fedge-agent join token --name a --dataset digits=nowhere", 2)
    run("a", "fedge-agent join token --name a --dataset digit=wide")
    run("b", "fedge-agent join token --name b --dataset digits=data-b")
    assert "already been used" in run("b", "fedge-agent join token --name c --state-dir c", 1)
    daemons |= {device: machines.start(device, "fedge-agent run") for device in "ab"}
    eventually(lambda: "in agent.toml has 'digit'" in run("hub", "fedge job show mine"))

    def edit_settings(old, new):
        settings = tmp_path / "a/.local/state/fedge/agent/agent.toml"
        settings.write_text(settings.read_text().replace(old, new))
        assert f"kill -HUP {daemons['a'].pid}" in run("a", "fedge-agent status")
        daemons["a"].send_signal(signal.SIGHUP)
        eventually(lambda: "has changed" not in run("a", "fedge-agent status"))

    edit_settings("digit =", "digits =")
    failed = run("hub", "fedge job watch mine", 1)
    assert "a: job fault: RuntimeError at train.py:18 (the model does not fit" in failed and "job resume" in failed
    edit_settings('/wide"', '/data-a"')
    run("hub", "fedge job resume mine")
    assert json.loads(run("hub", "fedge job watch mine --json"))["best"]["value"] > 0.9

    run("hub", "fedge model export mine -o model.onnx")
    run("hub", "fedge model promote mine --canary 10% --wait")
    np.save(tmp_path / "new.npy", np.float32([[-2, 0, 0, 0], [2, 0, 0, 0]]))
    for model in ("mine", "model.onnx"):
        predictions = json.loads(run("b", f"fedge-agent predict {model} new.npy --json"))["predictions"]
        assert [each["largest"] for each in predictions] == [0, 1]

    daemons["hub"].terminate()
    daemons["hub"].wait()
    assert "Is it running?" in run("hub", "fedge job list", 1)
