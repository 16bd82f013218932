"""The shipped units, alerts and scripts, read by the tools that will read them in the field."""

import shutil
import subprocess

import pytest

from support.installs import CHECKOUT, call

DEPLOY = CHECKOUT / "deploy"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@needs("systemd-analyze")
@pytest.mark.parametrize(("daemon", "cuda"), [("agent", False), ("agent", True), ("coordinator", False)])
def test_units_are_valid_and_hardened(tmp_path, daemon, cuda):
    unit = tmp_path / f"fedge-{daemon}.service"
    text = (DEPLOY / "systemd" / unit.name).read_text() + cuda * (DEPLOY / "systemd/cuda.conf").read_text()
    unit.write_text(text.replace(f"/opt/fedge/bin/fedge-{daemon}", "/bin/true"))
    call("systemd-analyze", "verify", "--recursive-errors=no", unit)
    # In tenths: it fails above 2.0.
    call("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


@needs("promtool")
def test_every_alert_fires_when_it_should():
    folder = DEPLOY / "monitoring"
    call("promtool", "check", "config", folder / "prometheus.yml")
    call("promtool", "test", "rules", *folder.glob("*.test.yml"))
    cases = (folder / "alerts.test.yml").read_text()
    for line in (folder / "alerts.yml").read_text().splitlines():
        if name := line.partition("- alert: ")[2]:
            assert cases.count(f"alertname: {name}") >= 2


@needs("shellcheck")
def test_scripts_pass_shellcheck():
    call(
        "shellcheck",
        DEPLOY / "install",
        DEPLOY / "command",
        CHECKOUT / "tests/deploy/boot",
        CHECKOUT / ".ci/run",
        CHECKOUT / "tests/cluster/isolated",
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Usage"),
        (["device"], "Usage"),
        (["agent", "--token"], "--token needs a value"),
        (["agent", "--token=fedge1-SECRET"], "a file that holds the token"),
        (["agent", "--state-dir", "here"], "/var/lib/fedge-agent"),
        (["agent", "--wheels", "."], "no fedge wheel"),
        (["coordinator", "--cuda"], "for an agent"),
    ],
)
def test_install_refuses_bad_usage_before_it_changes_anything(tmp_path, arguments, words):
    done = subprocess.run([DEPLOY / "install", *arguments], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and words in done.stderr and "SECRET" not in done.stderr
