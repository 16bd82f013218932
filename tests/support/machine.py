"""A machine with a real systemd and no network, in namespaces of its own. It needs root."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from support.commands import eventually
from support.installs import CHECKOUT, call

_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"


class Machine:
    def __init__(self, init):
        self._enter = ["nsenter", "--all", "--target", str(init.pid), "env", "-i", f"PATH={_PATH}", "HOME=/root"]

    def run(self, script, status=0, input=""):
        """A shell script, as root."""
        done = subprocess.run([*self._enter, "bash", "-ec", script], capture_output=True, text=True, input=input)
        assert status in (None, done.returncode), f"{script}: exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def output(self, script):
        return self.run(script).stdout.strip()

    def json(self, script):
        return json.loads(self.output(f"{script} --json"))

    def show(self, unit, key):
        return self.output(f"systemctl show {unit} --value --property {key}")

    def journal(self, matches):
        return self.output(f"journalctl --sync; journalctl --quiet --output cat {matches}")


def why_no_machine():
    if os.geteuid():
        return "booting systemd needs root"
    missing = [name for name in ("systemd-nspawn", "dbus-daemon", "setfacl") if not shutil.which(name)]
    imports = ["/usr/bin/python3", "-c", "import ensurepip, systemd.journal"]
    if missing or subprocess.run(imports, capture_output=True).returncode:
        return "needs Debian's systemd-container, dbus, acl, python3-venv and python3-systemd"
    return None


@contextmanager
def booted(folder, mounts):
    """`mounts` maps folders here to where the machine sees them, read-only."""
    hierarchy = call("findmnt", "--noheadings", "--first-only", "--types", "cgroup2", "--output", "TARGET").strip()
    group, log = Path(hierarchy, f"fedge-test-{os.getpid()}"), folder / "console.log"
    (folder / "root").mkdir()
    group.mkdir()
    command = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs", "setpriv", "--pdeathsig", "KILL"]
    command += ["unshare", "--mount", "--cgroup", "--net", "--pid", "--kill-child", "--mount-proc"]
    command += [CHECKOUT / "tests/deploy/boot", folder / "root", *(f"--bind-ro={a}:{b}" for a, b in mounts.items())]
    with log.open("w") as console:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=console, stderr=console)

    def init():
        assert process.poll() is None, log.read_text()
        return next((child for child in process.children(recursive=True) if child.name() == "systemd"), None)

    try:
        machine = Machine(eventually(init))
        eventually(lambda: machine.run("systemctl is-active multi-user.target", None).returncode == 0)
        yield machine
    finally:
        (group / "cgroup.kill").write_text("1")
        process.wait()
        eventually(lambda: "populated 0" in (group / "cgroup.events").read_text())
        for path, _, _ in os.walk(group, topdown=False):
            Path(path).rmdir()
