"""The leader dies, freezes or loses the database in mid-round, and the job goes on with nothing lost or doubled."""

import json
import os
import signal
import socket
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest

from fedge.link.identity import Identity
from fedge_admin.loopback import free_port_pair
from support.cluster import BOTH, FIRST, SECOND, ClusterFleet
from support.commands import command_line, eventually, run

pytestmark = pytest.mark.cluster

PROMISED_SECONDS = 15
BALANCER = """
defaults
    timeout connect 2s
    timeout client 60s
    timeout server 60s
    retries 0
    option httpchk GET /leader
    default-server check inter 1s fall 2 rise 1 on-marked-down shutdown-sessions
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, services):
    """`a` joined before there was a standby, `b` after, and `c` knows only a load balancer."""
    with ClusterFleet(tmp_path_factory.mktemp("takeover"), services) as fleet:
        fleet.found()
        fleet.start(FIRST)
        join(fleet, "a")
        fleet.add_second()
        fleet.start(SECOND)
        eventually(lambda: len(Identity.load(fleet.folder / "a" / "identity.toml").addresses) == 2)
        join(fleet, "b")
        port, config = free_port_pair(), fleet.folder / "haproxy.conf"
        servers = [(name, fleet.ports[name], fleet.metrics_ports[name]) for name in BOTH]
        config.write_text(
            f"global\n maxconn 50\n{BALANCER}"
            + "".join(
                f"listen l{n}\n bind 127.0.0.1:{port + n}\n"
                + "".join(f" server {name} 127.0.0.1:{own + n} port {check}\n" for name, own, check in servers)
                for n in (0, 1)
            )
        )
        balancer = subprocess.Popen(["haproxy", "-db", "-f", config], stderr=subprocess.DEVNULL)
        try:
            join(fleet, "c", "--coordinator", f"127.0.0.1:{port}")
            admin = Identity.load(fleet.folder / SECOND / "admin.toml")
            replace(admin, addresses=[f"127.0.0.1:{port}"]).save(fleet.folder / "balanced.toml")
            fleet.wait_until_online("a", "b", "c")
            yield fleet
        finally:
            balancer.kill()
            balancer.wait()


def join(fleet, name, *options):
    device = ("--state-dir", fleet.folder / name, "--name", name, "--dataset", f"data={fleet.site(name)}")
    run("fedge-agent", "join", fleet.fedge("token", "create").stdout, *device, *options)
    fleet.configure(name, threads=1, **fleet._policy)
    fleet.start(name)


class LongJob:
    """One job for all these tests, since starting workers is what takes time. `b` holds it in each round."""

    ROUNDS = 12

    def __init__(self, fleet):
        self._fleet, self.round = fleet, 1
        for number in range(1, self.ROUNDS + 1):
            (fleet.data("b") / f"gate-{number}").touch()
        fleet.site("b", step=4)
        # With a quorum of one, a new leader that did not wait for everybody would change the weights.
        settings = {"agents": {"min": 1}, "model": {"keep": 2}, "params": {"size": 100_000}}
        self.id = fleet.submit(rounds=self.ROUNDS, **settings)

    def held(self):
        """The leader and the standby, once only `b` is awaited."""
        roles = self._fleet.roles()
        self._fleet.until_reason(self.id, "waiting for b, step")
        eventually(lambda: all(f"training round {self.round}\n" in self._fleet.log(name) for name in "abc"))
        return roles

    def release(self):
        (self._fleet.data("b") / f"gate-{self.round}").unlink()
        self.round += 1

    def moves_on(self, since=None):
        eventually(lambda: self._fleet.committed(self.id) == self.round - 1, 40)
        if since:
            print(f"moving again after {(seconds := time.monotonic() - since):.1f} s")
            assert seconds < PROMISED_SECONDS

    def slow_commit(self, when=""):
        """Let the round go, and return while the server is busy with its transaction."""
        self._fleet.sql(f"""
            CREATE OR REPLACE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM pg_sleep(1); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER slow{self.round} AFTER INSERT ON rounds {when} FOR EACH ROW
                WHEN (NEW.round = {self.round}) EXECUTE FUNCTION dawdle()
        """)
        self.release()
        eventually(lambda: self._fleet.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))


@pytest.fixture(scope="module")
def job(fleet):
    return LongJob(fleet)


def test_a_standby_is_healthy_and_closed_and_says_so(fleet):
    leader, standby = fleet.roles()
    assert [fleet.get(standby, path)[0] for path in ("/leader", "/health")] == [503, 200]
    assert "fedge_leader 1.0" in fleet.get(leader, "/metrics")[1]
    metrics = fleet.get(standby, "/metrics")[1]
    assert "fedge_leader 0.0" in metrics and "fedge_ready 1.0" in metrics and "fedge_agents{" not in metrics
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", fleet.ports[standby]))
    fleet.processes[standby].send_signal(signal.SIGHUP)
    findings = json.loads(run("fedge-agent", "doctor", "--state-dir", fleet.folder / "a", "--json", status=None).stdout)
    assert [each["ok"] for each in findings if each["check"] in ("address", "tls")] == [True] * 3
    assert fleet.roles() == (leader, standby)


def test_a_killed_leader_is_replaced(fleet, job, tmp_path):
    leader, standby = job.held()
    fleet.kill(leader)
    since = time.monotonic()
    job.release()
    assert fleet.json("job", "show", job.id)["id"] == job.id
    job.moves_on(since)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(10)
        fleet.start(leader, environment={"NOTIFY_SOCKET": str(tmp_path / "notify")})
        assert systemd.recv(999).startswith(b"READY=1\nSTATUS=standing by")
        assert systemd.recv(999).startswith(b"WATCHDOG=1")
    assert fleet.roles() == (standby, leader)


def test_a_leader_frozen_in_a_commit_is_deposed_and_commits_nothing_when_it_wakes(fleet, job):
    leader, standby = job.held()
    token, watch = fleet.fedge("token", "create").stdout, command_line("fedge", "job", "watch", job.id)
    with (fleet.folder / "watch").open("w") as output:
        watcher = subprocess.Popen(
            watch, env=os.environ | {"FEDGE_PROFILE": str(fleet.profile)}, stdout=output, stderr=output
        )
    try:
        eventually(lambda: f"round {job.round - 1}/" in (fleet.folder / "watch").read_text())
        job.slow_commit()
        fleet.processes[leader].send_signal(signal.SIGSTOP)
        since = time.monotonic()
        run("fedge-agent", "join", token, "--state-dir", fleet.folder / "meanwhile", "--name", "meanwhile")
        assert fleet.json("job", "show", job.id)["id"] == job.id
        job.moves_on(since)
        eventually(lambda: f"round {job.round - 1}/" in (fleet.folder / "watch").read_text(), 20)
        print(f"the watcher followed after {(seconds := time.monotonic() - since):.1f} s")
        assert seconds < PROMISED_SECONDS
    finally:
        watcher.kill()
        watcher.wait()
    before = [fleet.sql(f"SELECT * FROM {table} ORDER BY 1, 2, 3") for table in ("rounds", "blobs", "audit", "jobs")]
    fleet.processes[leader].send_signal(signal.SIGCONT)
    assert fleet.roles() == (standby, leader) and "cannot lead: lost the database" in fleet.log(leader)
    assert [
        fleet.sql(f"SELECT * FROM {table} ORDER BY 1, 2, 3") for table in ("rounds", "blobs", "audit", "jobs")
    ] == before
    eventually(lambda: fleet.objects() == fleet.files())


def test_a_commit_whose_acknowledgement_is_lost_counts_once(fleet, job):
    leader, _ = job.held()
    job.slow_commit("DEFERRABLE INITIALLY DEFERRED")
    fleet.to_database[leader].cut()
    job.moves_on()
    job.held()
    assert f"round {job.round - 1} committed" not in fleet.log(FIRST) + fleet.log(SECOND)


def test_a_leader_whose_link_to_the_database_goes_black_lets_its_agents_go(fleet, job):
    leader, standby = job.held()
    fleet.to_database[leader].is_down = True
    fleet.to_database[leader].black_hole()
    since = time.monotonic()
    job.release()
    job.moves_on(since)
    assert "no answer for 5 s" in fleet.log(leader) and fleet.get(leader, "/health")[0] == 503
    fleet.to_database[leader].is_down = False
    assert fleet.roles() == (standby, leader)


def test_a_crash_of_the_database_pauses_the_work(fleet, job, services):
    job.held()
    services.crash_database()
    job.release()
    eventually(lambda: [fleet.get(name, "/health")[0] for name in BOTH] == [503, 503])
    assert "no answer at" in fleet.fedge("job", "list", status=1).stderr
    services.start_database()
    job.moves_on()


def test_an_outage_of_the_bucket_pauses_the_job_and_says_why(fleet, job):
    leader, standby = job.held()
    fleet.to_bucket[leader].is_down = True
    fleet.to_bucket[leader].cut()
    job.release()
    assert fleet.until_reason(job.id, "the bucket models at http://127.0.0.1")["state"] == "paused"
    assert fleet.committed(job.id) == job.round - 2 and fleet.roles() == (leader, standby)
    fleet.to_bucket[leader].is_down = False
    job.moves_on()


def test_an_agent_that_dies_with_the_leader_is_not_waited_for_long(fleet, job):
    leader, _ = job.held()
    fleet.processes[leader].send_signal(signal.SIGSTOP)
    fleet.kill("c")
    since = time.monotonic()
    job.release()
    assert fleet.json("job", "show", job.id, "--profile", fleet.folder / "balanced.toml")["id"] == job.id
    job.moves_on(since)
    fleet.restart(leader)
    fleet.start("c")
    fleet.roles()
    fleet.wait_until_online("c")


def test_after_all_that_every_round_counted_once_and_the_bucket_is_tidy(fleet, job):
    leader, _ = fleet.roles()
    assert fleet.stop(leader) == 0
    fleet.start(leader)
    fleet.roles()
    for gate in fleet.data("b").glob("gate*"):
        gate.unlink()
    rounds = fleet.finish(job.id)["rounds"]
    assert [each["round"] for each in rounds] == list(range(1, job.ROUNDS + 1))
    assert sum(each["agents"] != ["a", "b", "c"] for each in rounds) <= 1
    expected = sum({3: 2, 2: 2.5}[len(each["agents"])] for each in rounds)
    assert np.all(fleet.weights(job.id)["weight"] == expected)
    assert all(fleet.log(name).count("training round") == job.ROUNDS for name in "ab")
    eventually(lambda: fleet.objects() == fleet.files())
    assert len(fleet.files()) == 3
