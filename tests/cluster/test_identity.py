"""What is trusted holds across a takeover and a restore."""

import shutil
import tomllib

import pytest

from fedge.errors import FedgeError
from fedge.link import enrol
from fedge.worker import policy
from fedge_admin.client import Client
from fedge_coordinator import installation
from fedge_coordinator.backup import back_up, restore
from fedge_coordinator.cluster import credentials
from fedge_coordinator.trust.authority import Authority
from support.cluster import FIRST, SECOND, ClusterFleet
from support.commands import eventually

WITHDRAWN, GIVEN = "a" * 64, "b" * 64

pytestmark = pytest.mark.cluster


def check_is_superseded(profile):
    with pytest.raises(FedgeError) as refused:
        Client(profile).call("ListJobs")
    assert refused.value.code == "superseded"


def test_a_takeover_and_a_restore_from_a_stale_machine_undo_nothing(tmp_path, services):
    with ClusterFleet(tmp_path, services) as fleet:
        fleet.found(), fleet.add_second(), fleet.start(FIRST), fleet.start(SECOND)
        fleet.enrol("gone", {})
        token = fleet.client.call("CreateToken", role="viewer", uses=1, ttl_seconds=60)["token"]
        enrol.join(token, "alice", profile := tmp_path / "alice.toml", as_agent=False)
        fleet.command(FIRST, "approve", WITHDRAWN)
        fleet.command(FIRST, "backup", backup := tmp_path / "backup.tar")
        fleet.fedge("agent", "delete", "gone", "--yes")
        old = shutil.copy(profile, tmp_path / "old.toml")
        Client(profile).renew(), Client(profile).call("ListJobs")
        fleet.stop(FIRST)
        eventually(lambda: fleet.get(SECOND, "/leader")[0] == 200)
        check_is_superseded(old)

        policy.withdraw_approval(tmp_path / SECOND, WITHDRAWN)
        fleet.configure(SECOND, code="approved")
        fleet.command(SECOND, "approve", GIVEN), fleet.command(SECOND, "rotate-ca")
        fleet.stop(SECOND)
        fleet.command(FIRST, "restore", backup)
        fleet.start(FIRST)
        eventually(lambda: fleet.get(FIRST, "/leader")[0] == 200)
        assert Authority.load(tmp_path / FIRST) == Authority.load(tmp_path / SECOND)
        assert policy.approved(tmp_path / FIRST) == [GIVEN]
        assert tomllib.loads((tmp_path / FIRST / "coordinator.toml").read_text())["code"] == "approved"
        check_is_superseded(old)
        assert Client(profile).call("ListAgents") == []


def test_a_restore_from_a_new_machine_keeps_the_cluster_s_newer_root(tmp_path, services):
    first, new = tmp_path / "first", tmp_path / "new"
    cluster = credentials.from_options(first, *services.urls(services.new_database()), None)
    installation.initialise(first, {"hosts": ["127.0.0.1"]}, cluster)
    back_up(first, tmp_path / "backup.tar")
    installation.start_rotation(first), installation.finish_rotation(first, force=True)
    restore(tmp_path / "backup.tar", new, cluster)
    assert Authority.load(new) == Authority.load(first)
