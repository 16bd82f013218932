"""While the database holds up the leader, everybody says what is awaited, and afterwards all goes on by itself."""

import socket
from contextlib import ExitStack

import numpy as np
import psycopg
import pytest

from support.cluster import BOTH, FIRST, SECOND, ClusterFleet
from support.commands import eventually

pytestmark = pytest.mark.cluster

AWAITED = "waits for its synchronous replica (spare)"


@pytest.fixture(scope="module")
def systemd(tmp_path_factory):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(tmp_path_factory.mktemp("systemd") / "notify"))
        listener.settimeout(10)
        yield listener


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, services, systemd):
    with ClusterFleet(tmp_path_factory.mktemp("replica"), services) as fleet:
        fleet.found()
        fleet.add_second()
        fleet.start(FIRST)
        fleet.start(SECOND, environment={"NOTIFY_SOCKET": systemd.getsockname()})
        fleet.add_agents("a")
        yield fleet


def assert_nobody_leads(fleet, words):
    for name in BOTH:
        eventually(lambda name=name: words in fleet.log(name).splitlines()[-1], 30)
    for name in BOTH:
        assert [fleet.get(name, path)[0] for path in ("/leader", "/health")] == [503, 503]
        assert {"fedge_leader 0.0", "fedge_ready 0.0"} <= set(fleet.get(name, "/metrics")[1].splitlines())


def test_a_synchronous_replica_is_awaited_in_words_and_no_round_is_lost(fleet, services, systemd):
    (fleet.data("a") / "gate-2").touch()
    with ExitStack() as settings:
        with services.replica():
            settings.enter_context(services.configured(synchronous_standby_names="spare"))
            job = fleet.submit(rounds=3, agents={"min": 1})
            fleet.until_reason(job, "round 2: 0 of 1 updates in; waiting for a, step")
        (fleet.data("a") / "gate-2").unlink()
        assert_nobody_leads(fleet, AWAITED)
        eventually(lambda: AWAITED in systemd.recv(999).decode())
        assert AWAITED in fleet.command(SECOND, "add-host", "other", status=1).stderr
        assert "There is no answer at" in fleet.fedge("job", "list", status=1).stderr
        assert fleet.committed(job) == 1
        assert_nobody_leads(fleet, AWAITED)
        with services.replica():
            fleet.roles()
            assert [each["round"] for each in fleet.finish(job)["rounds"]] == [1, 2, 3]
            assert np.all(fleet.weights(job)["weight"] == 3)
            settings.close()


def test_a_command_that_is_first_to_meet_it_says_so_too(fleet, services):
    fleet.roles()
    with services.configured(synchronous_standby_names="spare"):
        assert AWAITED in fleet.command(SECOND, "add-host", "another", status=1).stderr
        fleet.fedge("token", "create", status=1)
        assert_nobody_leads(fleet, AWAITED)
    fleet.roles()


def test_a_statement_that_is_held_up_by_a_lock_is_named(fleet, services):
    fleet.roles()
    with psycopg.connect(services.urls(fleet.database)[0]) as administrator:
        administrator.execute("LOCK TABLE jobs")
        assert_nobody_leads(fleet, "waiting on Lock in pg_stat_activity")
    fleet.roles()
    fleet.wait_until_online("a")
