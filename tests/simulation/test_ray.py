"""The pool on a real Ray cluster of two nodes, in a network that has only loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

from fedge_admin.simulation import simulate
from support.commands import command_line, eventually, run
from support.jobs import write_job
from support.simulations import LEARNER, assert_same_weights, weights_of

# When the first process of the PID namespace ends, so does all that Ray started.
PRIVATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
HEAD = "127.0.0.1:6390"

# In round 3 each worker says that it holds work, and waits while the gate is there.
GATED = (
    LEARNER
    + """
    def train(self, model, data):
        gate = Path(self.params["gate"])
        if self.round == 3 and gate.exists():
            gate.with_name(f"held-{os.getpid()}").touch()
            while gate.exists():
                time.sleep(0.05)
        return super().train(model, data)

import os
from pathlib import Path
"""
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("ray"), reason="the extra `ray` is not installed"),
]


def test_two_nodes_give_the_local_result_though_one_is_lost(tmp_path):
    if not shutil.which("ip") or subprocess.run([*PRIVATE, "true"]).returncode:
        pytest.skip("it needs `ip`, and the right to make namespaces")
    params = {"items": 600, "gate": str(tmp_path / "gate")}
    job = write_job(tmp_path / "job", GATED, rounds=5, params=params, model={"private": ["4.bias"]})
    local = simulate(job, job, agents=6, split="dirichlet:1", out=tmp_path / "local", workers=1, quiet=True)
    (tmp_path / "gate").touch()
    inside = [*PRIVATE, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, __file__, tmp_path]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    subprocess.run(inside, env=env, check=True, timeout=240)
    on_ray = json.loads((tmp_path / "ray" / "job.json").read_text())
    assert on_ray["workers"] == 1 and "its work is run again" in (tmp_path / "stderr").read_text()
    assert [(r["agents"], r["rejected"], r["metrics"]) for r in on_ray["rounds"]] == [
        (r["agents"], [], r["metrics"]) for r in local["rounds"]
    ]
    assert_same_weights(load_file(tmp_path / "ray" / "model.safetensors"), weights_of(local))


def inside_the_namespace(folder):
    # A /tmp/ray of its own, under which Ray's socket paths stay short enough.
    with tempfile.TemporaryDirectory() as short:
        os.environ["RAY_TMPDIR"] = os.environ["TMPDIR"] = short
        node = ["start", "--num-cpus=1", "--object-store-memory=100000000", "--node-ip-address=127.0.0.1"]
        run("ray", *node, "--head", "--port=6390", "--include-dashboard=false", "--disable-usage-stats")
        [first] = raylets()
        run("ray", *node, f"--address={HEAD}")
        [second] = raylets() - {first}
        options = ["--agents", 6, "--split", "dirichlet:1", "--out", folder / "ray", "--ray", HEAD]
        command = command_line("fedge", "simulate", folder / "job", "--dataset", f"data={folder / 'job'}", *options)
        with (folder / "stderr").open("w") as log, subprocess.Popen(command, stderr=log) as simulation:
            eventually(lambda: len(list(folder.glob("held-*"))) == 2 or simulation.poll() is not None, 120)
            for process in (*second.children(recursive=True), second):
                process.kill()
            (folder / "gate").unlink()
        assert simulation.returncode == 0, (folder / "stderr").read_text()


def raylets():
    return {process for process in psutil.process_iter(["name"]) if process.info["name"] == "raylet"}


if __name__ == "__main__":
    inside_the_namespace(Path(sys.argv[1]))
