"""fedge outside the checkout. These download wheels, and all borrow the installed torch."""

import json
import sys
import sysconfig

import numpy as np
import pytest

from support.fleet import Fleet
from support.installs import BESIDE_TORCH, CHECKOUT, DEPENDENCIES, call, make_environment, pip

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def check_demo(environment, folder):
    assert call(environment / "bin/python", "-c", "import fedge; print(fedge.__file__)").startswith(str(environment))
    done = json.loads(call(environment / "bin/fedge", "demo", "--out", folder, "--json", cwd=environment))
    assert done["accuracy"] >= 0.95 and (folder / "model.onnx").stat().st_size


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_outside_the_checkout(tmp_path, wheel, source):
    environment = make_environment(tmp_path / "venv", sysconfig.get_path("purelib"))
    package = wheel if source == "wheel" else f"git+{CHECKOUT.as_uri()}"
    pip("install", "--ignore-installed", "--no-deps", package, environment=environment)
    check_demo(environment, tmp_path / "out")


@pytest.fixture(scope="module")
def oldest(tmp_path_factory, wheel, only_torch):
    """An environment with each dependency but torch at its lower bound."""
    environment = make_environment(tmp_path_factory.mktemp("oldest"), only_torch)
    pins = [f"{r.name}=={bound.version}" for r in BESIDE_TORCH for bound in r.specifier if bound.operator == ">="]
    assert len(pins) == len(BESIDE_TORCH), "each dependency needs a lower bound"
    pip("install", "--no-compile", "--only-binary", ":all:", wheel, *pins, environment=environment)
    return environment


def test_the_demo_runs_on_the_oldest_dependencies(tmp_path, oldest):
    check_demo(oldest, tmp_path)


@pytest.mark.parametrize("old_daemon", ["coordinator", "a"], ids=["old coordinator", "old agent"])
def test_the_oldest_and_the_newest_dependencies_talk(tmp_path, monkeypatch, oldest, old_daemon):
    def start(name):
        with monkeypatch.context() as patch:
            if name == old_daemon:
                patch.setattr(sys, "executable", str(oldest / "bin/python"))
            fleet.start(name)

    with Fleet(tmp_path) as fleet:
        start("coordinator")
        token = call(oldest / "bin/fedge", "--profile", fleet.profile, "token", "create")
        join = ["join", "-", "--state-dir", tmp_path / "a", "--name", "a", "--dataset", f"data={fleet.site('a')}"]
        call(oldest / "bin/python" if old_daemon == "a" else sys.executable, "-m", "fedge_agent", *join, input=token)
        start("a")
        job = fleet.finish(fleet.submit(agents={"min": 1}, params={"size": 300_000}))
        assert np.all(fleet.weights(job["id"])["weight"] == 2)


def test_every_dependency_has_an_aarch64_wheel(tmp_path):
    # Debian 11 and JetPack 5 have glibc 2.31.
    platforms = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 32))]
    options = ["install", "--dry-run", "--ignore-installed", "--quiet", "--report", "-", "--only-binary", ":all:"]
    options += ["--target", tmp_path, "--python-version", "3.11", *(f"--platform={platform}" for platform in platforms)]
    found = json.loads(pip(*options, *BESIDE_TORCH))["install"]
    # pip judges markers by this machine, and would look for x86-64's CUDA packages among torch's own dependencies.
    (torch,) = (bound.version for r in DEPENDENCIES if r.name == "torch" for bound in r.specifier)
    found += json.loads(pip(*options, "--no-deps", f"torch=={torch}"))["install"]
    files = [item["download_info"]["url"] for item in found]
    assert len(files) >= len(DEPENDENCIES)
    assert all("aarch64" in file or file.endswith("-any.whl") for file in files), files
