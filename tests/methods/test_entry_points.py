"""A method from another package."""

import shutil
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedge.method_names import choose_method
from support.fleet import Fleet
from support.in_process import Line, Run
from support.regression import FULL_BATCH, descend, make_sites, mean, w_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_method"


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    """The example as pip would leave it, and two entry points that are broken."""
    points = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]["fedge.methods"]
    points |= {"absent": "no_such_module:Method", "wrong": "json:loads"}
    about = tmp_path / "site" / "fedge_clipped-0.1.0.dist-info"
    about.mkdir(parents=True)
    (about / "entry_points.txt").write_text("[fedge.methods]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    shutil.copy(EXAMPLE / "fedge_clipped.py", about.parent)
    monkeypatch.syspath_prepend(about.parent)
    yield
    sys.modules.pop("fedge_clipped", None)


def test_the_example_clips(tmp_path):
    sites = make_sites()
    changes = {agent: descend(site, np.zeros(2)) for agent, site in sites.items()}
    limit = float(np.median([np.linalg.norm(change) for change in changes.values()]))
    run = Run(tmp_path, Line, sites, rounds=1, train=FULL_BATCH, method={"name": "clipped", "max_norm": limit}).play()
    clipped = {agent: change * min(1, limit / np.linalg.norm(change)) for agent, change in changes.items()}
    assert_allclose(w_of(run), mean(sites, clipped), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "words"),
    [("cliped", "did you mean 'clipped'"), ("absent", "cannot be loaded"), ("wrong", "not a subclass")],
)
def test_a_name_that_leads_nowhere_is_explained(name, words):
    with pytest.raises(ValueError, match=words):
        choose_method({"name": name})


NEEDS_A_FILE = """
from pathlib import Path

from fedge.methods import FedAvg


class Method(FedAvg):
    def run_round(self, this):
        Path("/no/such/table").read_text()
"""


@pytest.mark.slow
def test_a_method_s_own_missing_file_fails_its_job_by_name(tmp_path):
    (tmp_path / "site" / "needs_a_file.py").write_text(NEEDS_A_FILE)
    with next((tmp_path / "site").glob("*.dist-info/entry_points.txt")).open("a") as points:
        points.write("needy = needs_a_file:Method\n")
    with Fleet(tmp_path) as fleet:
        fleet.start("coordinator", environment=(installed_here := {"PYTHONPATH": str(tmp_path / "site")}))
        fleet.enrol("a", {"data": fleet.site("a")})
        fleet.start("a", environment=installed_here)
        reason = fleet.finish(fleet.submit(method={"name": "needy"}, agents={"min": 1}), "failed")["reason"]
        assert "the method needy raised FileNotFoundError" in reason and "/no/such/table" in reason
        # The traceback is there on purpose.
        fleet.stop("coordinator"), fleet.processes.pop("coordinator")
