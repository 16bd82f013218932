"""The shipped install command and units, under a real systemd with no network."""

import json

import pytest

from support.commands import eventually
from support.installs import CHECKOUT
from support.jobs import write_job
from support.machine import booted, why_no_machine

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

AGENT, COORDINATOR = "fedge-agent", "fedge-coordinator"
DATA = "/home/pi/data"
# What a torch user does most, and so what the unit's system call filter must let through.
CONVOLUTION = """
import os
import socket

from torch.utils.data import DataLoader


class Job(Adder):
    def train(self, model, data):
        for batch in DataLoader(torch.ones(4, 3, 16, 16), batch_size=2, num_workers=1):
            nn.Conv2d(3, 8, 3)(batch).sum().backward()
        time.sleep(0.2)  # Quicker rounds are not logged.
        refused = 0
        for attempt in (socket.socket, lambda: open("/var/lib/fedge-agent/identity.toml")):
            try:
                attempt()
            except PermissionError:
                refused += 1
        return super().train(model, data) | {"refused": refused, "uid": os.getuid()}
"""


@pytest.fixture(scope="module")
def machine(request, tmp_path_factory):
    """One machine that is both coordinator and device. Its torch and its data are in a closed home folder."""
    if reason := why_no_machine():
        pytest.skip(reason)
    jobs = tmp_path_factory.mktemp("jobs")
    jobs.chmod(0o755)
    write_job(jobs / "convolution", CONVOLUTION, agents={"min": 1})
    write_job(jobs / "adder", agents={"min": 1}, rounds=3)
    mounts = {CHECKOUT / "deploy": "/mnt/deploy", CHECKOUT: "/mnt/clone", jobs: "/mnt/jobs"}
    mounts[request.getfixturevalue("wheels")] = "/mnt/wheels"
    mounts[request.getfixturevalue("only_torch")] = "/mnt/torch-packages"
    with booted(tmp_path_factory.mktemp("machine"), mounts) as machine:
        machine.run(f"""
            systemd-sysusers --inline 'u pi 1000'
            mkdir -p {DATA}; echo '{{}}' >{DATA}/site.json; chown -R pi /home/pi; chmod 700 /home/pi
            python3 -m venv --without-pip --system-site-packages /home/pi/venv
            mount --bind /mnt/torch-packages /home/pi/venv/lib/*/site-packages
            /mnt/deploy/install coordinator --host localhost --wheels /mnt/wheels --python /home/pi/venv/bin/python
        """)
        installed = install_agent(machine, f"--token - --name pi-1 --dataset data={DATA}", "fedge token create |")
        assert "FAIL" not in installed.stdout, installed.stdout
        yield machine
        print(machine.journal("--unit 'fedge-*' --lines 100"))


def install_agent(machine, options="", before="", status=0):
    return machine.run(f"{before} /mnt/deploy/install agent --wheels /mnt/wheels {options}", status)


def wait_for_status(machine, unit, words):
    eventually(lambda: words in machine.show(unit, "StatusText"))


def test_a_job_runs_to_an_onnx_file_in_the_sandbox(machine):
    job = machine.json("fedge job submit /mnt/jobs/convolution --wait")
    metrics = job["rounds"][-1]["metrics"]
    assert metrics["train_refused"] == 2
    assert metrics["train_uid"] == int(machine.output(f"id -u {AGENT}")) != 0
    machine.run("fedge model export convolution -o /tmp/model.onnx; test -s /tmp/model.onnx")
    for unit in (AGENT, COORDINATOR):
        assert "round 1" in machine.journal(f"_SYSTEMD_UNIT={unit}.service FEDGE_JOB={job['id']} FEDGE_ROUND=1")
    wait_for_status(machine, COORDINATOR, "1 agent online")


def test_the_torch_that_was_there_is_used(machine):
    assert machine.output("/opt/fedge/bin/pip show torch | grep ^Location").startswith("Location: /home/pi/venv/")


@pytest.mark.parametrize("unit", [AGENT, COORDINATOR])
@pytest.mark.parametrize("signal", ["KILL", "STOP"], ids=["kill", "hang"])
def test_a_job_outlives_a_fault(machine, unit, signal):
    machine.run(f"""
        mkdir -p /run/systemd/system/{unit}.service.d; touch {DATA}/gate-2
        printf '[Service]\\nWatchdogSec=8' >/run/systemd/system/{unit}.service.d/soon.conf
        systemctl daemon-reload; systemctl restart {unit}
    """)
    job = machine.json("fedge job submit /mnt/jobs/adder")["id"]
    wait_for_status(machine, AGENT, f"job {job}, round 2")
    restarts, run = int(machine.show(unit, "NRestarts")), machine.show(unit, "InvocationID")
    machine.run(f"kill -{signal} {machine.show(unit, 'MainPID')}")
    eventually(lambda: int(machine.show(unit, "NRestarts")) == restarts + 1)
    assert ("Watchdog timeout" in machine.journal(f"INVOCATION_ID={run}")) == (signal == "STOP")
    machine.run(f"systemctl start {unit}; rm {DATA}/gate-2")
    eventually(lambda: machine.json(f"fedge job show {job}")["state"] == "completed", 120)
    weights = machine.output(f"""
        fedge model export {job} --format safetensors --round last -o /tmp/{job} >/dev/null
        /opt/fedge/bin/python -c 'import safetensors.numpy as s; print(s.load_file("/tmp/{job}")["weight"].tolist())'
        rm -r /run/systemd/system/{unit}.service.d; systemctl daemon-reload; systemctl restart {unit}
    """)
    assert json.loads(weights) == [[3, 3, 3, 3]]


def test_reload_applies_settings_in_the_same_process(machine):
    before = [machine.show(unit, "MainPID") for unit in (AGENT, COORDINATOR)]
    machine.run(f"printf '[labels]\\nsite = \"north\"\\n' >>/var/lib/{AGENT}/agent.toml")
    machine.run(f"systemctl reload {AGENT} {COORDINATOR}")
    eventually(lambda: machine.json("fedge agent show pi-1")["labels"] == {"site": "north"})
    assert [machine.show(unit, "MainPID") for unit in (AGENT, COORDINATOR)] == before


def test_the_owners_commands_find_the_services_state(machine):
    assert machine.json(f"{AGENT} status")["sandboxed"]
    machine.run(f"{AGENT} approve {'a' * 64}; {COORDINATOR} add-host 127.0.0.1; {COORDINATOR} backup /root/backup.tar")
    machine.run(f"systemctl stop {COORDINATOR}; {COORDINATOR} restore /root/backup.tar; systemctl start {COORDINATOR}")
    for unit in (AGENT, COORDINATOR):
        assert machine.output(f"find /var/lib/{unit} ! -user {unit}") == ""
    wait_for_status(machine, COORDINATOR, "1 agent online")


def test_doctor_sees_what_the_service_sees(machine):
    machine.run(f"""
        mkdir -p /tmp/data /srv/closed; touch /tmp/data/x /srv/closed/x; chmod 700 /srv/closed
        printf '[datasets]\\nprivate-tmp = "/tmp/data"\\nclosed = "/srv/closed"\\ngood = "{DATA}"' >/srv/agent.toml
    """)
    findings = json.loads(machine.run(f"{AGENT} doctor --config /srv/agent.toml --json", 1).stdout)
    assert [finding["detail"].split(":")[0] for finding in findings if not finding["ok"]] == ["private-tmp", "closed"]


def test_other_users_can_pass_through_to_shared_files_only(machine):
    state, as_pi = f"/var/lib/{AGENT}", "setpriv --reuid pi --regid pi --clear-groups"
    machine.run(f"install -o {AGENT} -m 644 /dev/null {state}/shared; {as_pi} cat {state}/shared")
    machine.run(f"{as_pi} cat {state}/identity.toml", 1)
    machine.run(f"{as_pi} cat /var/lib/{COORDINATOR}/authority.toml", 1)
    assert "sudo" in machine.run(f"{as_pi} {AGENT} status", 1).stderr


def test_another_users_application_can_use_a_promoted_model_and_read_nothing_else(machine):
    state, as_pi = f"/var/lib/{AGENT}", "setpriv --reuid pi --regid pi --clear-groups env HOME=/home/pi"
    machine.run("fedge job submit /mnt/jobs/adder --wait; fedge model promote adder --wait")
    predict = "import fedge; print(fedge.Predictor('adder').predict([[1, 1, 1, 1]]).item())"
    assert machine.output(f'{as_pi} /opt/fedge/bin/python -c "{predict}"') == "15.0"
    files = machine.output(f"find {state} -type f ! -name shared ! -name agent.toml").split()
    readable = [path for path in files if machine.run(f"{as_pi} test -r {path}", None).returncode == 0]
    assert f"{state}/identity.toml" in files
    assert readable == [machine.output(f"realpath {state}/models/adder/current.onnx")]
    machine.run(f"{as_pi} touch {state}/models/adder/current.onnx", 1)


@pytest.mark.parametrize("unit", [AGENT, COORDINATOR])
def test_other_services_sockets_and_shared_memory_are_hidden(machine, unit):
    machine.run(f"""
        touch /dev/shm/another-programs; test -S /run/dbus/system_bus_socket
        mkdir -p /run/systemd/resolve; cd /run/systemd/resolve; touch stub-resolv.conf; rm -f io.systemd.Resolve
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("io.systemd.Resolve")'
        chmod 666 io.systemd.Resolve; systemctl restart {unit}
    """)
    as_service = f"nsenter --mount --target {machine.show(unit, 'MainPID')} setpriv --reuid {unit}"
    machine.run(f"{as_service} test -r /run/systemd/resolve/stub-resolv.conf")
    search = "find /run /dev/shm \\( -name another-programs -o -writable -exec test -S {} \\; \\) -print"
    seen = machine.output(f"{as_service} {search} || true").split()
    assert [path for path in seen if not path.startswith("/run/systemd/journal/")] == ["/run/systemd/notify"]


def test_installing_again_upgrades_and_keeps_the_identity(machine):
    module = machine.output("echo /opt/fedge/lib/*/site-packages/fedge/__init__.py")
    machine.run(f"echo '# an older build' >>{module}")
    identity, before = (machine.output(f"sha256sum /var/lib/{AGENT}/identity.toml"), machine.show(AGENT, "MainPID"))
    assert "already joined" in install_agent(machine, "--token - --name other --cuda").stdout
    assert "an older build" not in machine.output(f"cat {module}")
    assert machine.output(f"sha256sum /var/lib/{AGENT}/identity.toml") == identity
    assert machine.show(AGENT, "MainPID") not in (before, "0")
    assert machine.show(AGENT, "PrivateDevices") == "no"
    assert {"video", "render"} < set(machine.output(f"id -Gn {AGENT}").split())
    wait_for_status(machine, COORDINATOR, "1 agent online")


def test_a_device_joins_anew_from_a_clone_with_a_token_file_and_closed_data(machine):
    installed = machine.run(f"""
        fedge token create >/root/token
        install -D -m 600 {DATA}/site.json "/home/pi/my data/site.json"; chmod 700 "/home/pi/my data"; cd /home/pi
        export PIP_NO_INDEX=1 PIP_FIND_LINKS=/mnt/wheels; umask 077
        /mnt/clone/deploy/install agent --token /root/token --replace --name pi-2 "--dataset=data=my data"
    """)
    assert "ok   datasets data: /home/pi/my data" in installed.stdout and "FAIL" not in installed.stdout
    assert machine.json("fedge job submit /mnt/jobs/adder --wait")["rounds"][-1]["agents"] == ["pi-2"]


def test_a_refused_token_leaves_the_device_working(machine):
    assert "not a join token" in install_agent(machine, "--token - --replace", "echo nonsense |", 2).stderr
    wait_for_status(machine, AGENT, "connected")
