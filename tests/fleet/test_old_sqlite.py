"""A coordinator's whole life on SQLite 3.34, which RHEL 9 and Debian 11 have."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from support.by_commands import COORDINATOR, FleetByCommands
from support.installs import CHECKOUT
from support.jobs import write_job, write_site

LIBRARY = Path(sys.prefix, "sqlite-3.34/lib/libsqlite3.so.0")
SIZE = 20_000

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not LIBRARY.exists(), reason="needs SQLite 3.34, which `make test-slow` gets with micromamba"),
]


def test_rounds_collection_promotion_deletion_backup_and_restore(tmp_path):
    old = {"LD_PRELOAD": str(LIBRARY), "PYTHONPATH": str(CHECKOUT / "tests/support/old_sqlite")}
    with FleetByCommands(tmp_path, old) as fleet:
        assert fleet.python("-c", "import sqlite3; print(sqlite3.sqlite_version)").startswith("3.34.")
        fleet.init()
        fleet.start(COORDINATOR)
        mapped = [each.path for each in psutil.Process(fleet.processes[COORDINATOR].pid).memory_maps()]
        assert [path for path in mapped if "libsqlite3" in path] == [str(LIBRARY.resolve())]
        fleet.join("a", write_site(tmp_path / "data"))
        fleet.start("a")
        settings = {"agents": {"min": 1}, "model": {"keep": 2}, "params": {"size": SIZE}}
        fleet.fedge("job", "submit", write_job(tmp_path / "adder", rounds=5, **settings), "--wait")
        assert "[0, 4, 5]" in str(fleet.fedge("model", "list"))
        for number in (4, 5):
            fleet.fedge("model", "promote", "adder", "--round", number, "--wait")
        fleet.fedge("model", "rollback", "adder", "--wait")
        fleet.coordinator("backup", tmp_path / "backup.tar")
        fleet.join("stolen", tmp_path / "data")
        fleet.fedge("agent", "revoke", "stolen")
        fleet.stop(COORDINATOR)

        assert "stolen" in fleet.coordinator("restore", tmp_path / "backup.tar")
        fleet.start(COORDINATOR)
        fleet.fedge("job", "resume", "adder", "--rounds", 7)
        fleet.until("adder", lambda job: job["state"] == "completed")
        assert np.all(fleet.weights("adder")["weight"] == 7) and fleet.prediction("a", "adder", SIZE) == 4
        assert fleet.fedge("job", "logs", "adder") and fleet.fedge("audit")
        fleet.coordinator("verify")
        fleet.fedge("job", "delete", "adder", "--yes")
        fleet.fedge("model", "delete", "adder", "--yes")
        assert fleet.fedge("job", "list") == []
        fleet.stop(COORDINATOR)
        fleet.coordinator("verify")
