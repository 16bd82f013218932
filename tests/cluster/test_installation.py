"""Setting a cluster up, moving into it and out of it, and what its coordinators share."""

import subprocess
import sys
import tomllib

import numpy as np
import psutil
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedge import Predictor
from fedge.link.identity import Identity
from support.cluster import BOTH, FIRST, SECOND, ClusterFleet
from support.commands import eventually, run
from support.services import KEY_ID, PASSWORD, SECRET

needs_services = pytest.mark.cluster


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, services):
    """It ran two rounds of `fleet.job` on the embedded store, and was moved in the third."""
    with ClusterFleet(tmp_path_factory.mktemp("moved"), services) as fleet:
        fleet.start(FIRST)
        fleet.add_agents("a")
        fleet.enrol("stolen", {})
        (fleet.data("a") / "gate-3").touch()
        fleet.job = fleet.submit(rounds=4, params={"size": 100_000}, agents={"min": 1})
        fleet.until_reason(fleet.job, "round 3: 0 of 1 updates in; waiting for a, step")
        fleet.fedge("model", "promote", fleet.job)
        fleet.command(FIRST, "backup", fleet.folder / "embedded.tar")
        fleet.fedge("agent", "revoke", "stolen")
        fleet.stop(FIRST)
        assert "restore" in fleet.command(FIRST, "init", "--host", "localhost", *fleet.options(), status=2).stderr
        moved = fleet.command(FIRST, "restore", fleet.folder / "embedded.tar", *fleet.options())
        assert "are kept: stolen" in moved.stdout and not (fleet.folder / FIRST / "fedge.db").exists()
        fleet.add_second()
        # The machine that has never seen the files leads.
        fleet.start(SECOND)
        fleet.configure("a", coordinator=[f"127.0.0.1:{fleet.port}", f"localhost:{fleet.ports[SECOND]}"])
        fleet.profile = fleet.folder / SECOND / "admin.toml"
        fleet.start(FIRST)
        assert fleet.roles() == (SECOND, FIRST)
        (fleet.data("a") / "gate-3").unlink()
        fleet.finish(fleet.job)
        yield fleet


@needs_services
def test_a_job_that_was_moved_ends_as_it_would_have(fleet):
    assert [fleet.weights(fleet.job, number)["weight"].max() for number in (1, 2, 4)] == [1, 2, 4]
    assert fleet.agents()["stolen"]["state"] == "revoked" and fleet.log("a").count("training round") == 4
    actions = [entry["action"] for entry in fleet.json("audit")]
    assert actions.index("job submit") < actions.index("restore") < actions.index("add coordinator")


@needs_services
def test_promoted_models_come_along_and_reach_a_new_device_from_the_bucket(fleet):
    def prediction(device):
        name, folder = fleet.show(fleet.job)["name"], fleet.folder / device
        eventually((folder / "models" / name / "current.onnx").exists)
        return Predictor(name, state_dir=folder).predict(np.zeros((1, 100_000), np.float32)).item()

    fleet.add_agents("new")
    assert prediction("new") == 2
    fleet.fedge("model", "promote", fleet.job)
    eventually(lambda: prediction("new") == prediction("a") == 4)
    fleet.stop("new")


@needs_services
def test_neither_service_nor_any_log_backup_or_open_file_has_a_secret(fleet, services):
    fleet.command(FIRST, "backup", fleet.folder / "cluster.tar")
    pem = tomllib.loads((fleet.folder / SECOND / "authority.toml").read_text())["key"]
    key = bytes.fromhex(tomllib.loads((fleet.folder / SECOND / "cluster.toml").read_text())["key"])
    scalar = load_pem_private_key(pem.encode(), None).private_numbers().private_value.to_bytes(32)
    bucket = services.bucket(fleet.database)
    stored = services.dump(fleet.database) + b"".join(
        bytes(bucket.get(path).bytes()) for path in services.objects(fleet.database)
    )
    assert b"stolen" in stored
    for secret in (pem.splitlines()[1].encode(), scalar, key, key.hex().encode(), b"hunter2"):
        assert secret not in stored and secret.hex().encode() not in stored
    assert not any(word in (fleet.folder / "cluster.tar").read_bytes() for word in (b"hunter2", key.hex().encode()))
    for name in BOTH:
        holders = [
            path for path in (fleet.folder / name).rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
        ]
        assert [(path.name, path.stat().st_mode & 0o777) for path in holders] == [("cluster.toml", 0o600)]
        process = psutil.Process(fleet.processes[name].pid)
        assert "hunter2" not in str([process.cmdline(), process.environ(), fleet.get(name, "/metrics")])


@needs_services
def test_settings_approvals_names_and_a_new_root_reach_the_other_coordinator(fleet):
    leader, standby = fleet.roles()

    def settings(name):
        return tomllib.loads((fleet.folder / name / "coordinator.toml").read_text())

    good = (fleet.folder / standby / "coordinator.toml").read_text()
    fleet.configure(standby, code="whatever")
    eventually(lambda: fleet.get(standby, "/health")[0] == 503)
    assert "code" not in settings(leader) and "coordinator.toml: code" in fleet.log(standby)
    (fleet.folder / standby / "coordinator.toml").write_text(good)
    fleet.configure(standby, code="approved")
    eventually(lambda: settings(leader).get("code") == "approved")
    assert settings(leader)["port"] == fleet.ports[leader]
    fleet.command(standby, "approve", "ab" * 32)
    eventually((fleet.folder / leader / "approved" / ("ab" * 32)).exists)
    (fleet.folder / leader / "approved" / ("ab" * 32)).unlink()
    eventually(lambda: not (fleet.folder / standby / "approved" / ("ab" * 32)).exists())
    fleet.configure(leader, code=None)
    fleet.command(standby, "add-host", "127.0.0.3")
    device = fleet.folder / "a" / "identity.toml"
    roots = Identity.load(device).roots
    fleet.command(standby, "rotate-ca")
    eventually(lambda: Identity.load(device).roots != roots)
    assert len({(fleet.folder / name / "authority.toml").read_text() for name in BOTH}) == 1
    fleet.fedge("agent", "list")
    assert f"127.0.0.3:{fleet.ports[standby]}" in Identity.load(fleet.profile).addresses
    eventually(lambda: "code" not in settings(standby))
    assert "already set up" in fleet.command(standby, "init", "--host", "localhost").stdout


@needs_services
def test_a_backup_of_a_cluster_restores_in_place_to_an_empty_database_and_to_the_embedded_store(fleet, services):
    backup = fleet.folder / "later.tar"
    fleet.command(FIRST, "backup", backup)
    fleet.enrol("later", {})
    fleet.fedge("agent", "revoke", "later")
    fleet.stop(FIRST)
    assert "a coordinator is running" in fleet.command(FIRST, "restore", backup, status=1).stderr
    fleet.stop(SECOND)
    services.bucket(fleet.database).delete([path for path in services.objects(fleet.database) if "/0-model" in path])
    fleet.command("third", "init", "--host", "x", "--cluster", fleet.folder / FIRST / "cluster.toml")
    assert "is missing from the bucket" in fleet.command("third", "backup", fleet.folder / "lacking.tar").stderr
    assert "are kept: later" in fleet.command(FIRST, "restore", backup).stdout
    assert list((fleet.folder / FIRST).glob("before-restore-*/from-cluster/fedge.db"))

    fleet.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public AUTHORIZATION fedge")
    assert "the database is empty" in fleet.command(SECOND, "rotate-ca", status=1).stderr
    assert "Revoke again" in fleet.command(FIRST, "restore", backup).stdout
    fleet.start(SECOND)
    vars(fleet).pop("client", None)
    fleet.wait_until(lambda: fleet.get(SECOND, "/leader")[0] == 200, "a leader")
    assert fleet.weights(fleet.job, 0)["weight"].max() == 0 and np.all(fleet.weights(fleet.job)["weight"] == 4)
    eventually(lambda: fleet.objects() == fleet.files())
    fleet.stop(SECOND)

    (fleet.folder / FIRST).rename(fleet.folder / "clustered")
    fleet.command(FIRST, "restore", backup)
    fleet.start(FIRST)
    vars(fleet).pop("client")
    assert not (fleet.folder / FIRST / "cluster.toml").exists() and np.all(fleet.weights(fleet.job)["weight"] == 4)
    fleet.wait_until_online("a")


@needs_services
def test_init_names_what_is_wrong_with_either_service_and_leaves_nothing(services, tmp_path):
    database, blobs = services.urls(services.new_database())
    latin = services.urls(services.new_database("TEMPLATE template0 ENCODING 'LATIN1'"))[0]

    def init(database, blobs, status=1, **options):
        arguments = ("--state-dir", tmp_path / "state", "--host", "x", "--database", database, "--blobs", blobs)
        done = run("fedge-coordinator", "init", *arguments, status=status, **options)
        assert "hunter2" not in done.stdout + done.stderr and KEY_ID not in done.stderr
        return done.stderr

    for words, urls in {
        "password authentication failed": (database.replace("hunter2", "hunter23"), blobs),
        "Connection refused": (database.replace(":5432", ":5"), blobs),
        "has the encoding LATIN1": (latin, blobs),
        "it answered SignatureDoesNotMatch": (database, blobs.replace("hunter2", "hunter23")),
        "the bucket other at": (database, blobs.replace("@models", "@other")),
    }.items():
        assert words in (said := init(*urls)), said
        assert said.count("\n") == 2 and not (tmp_path / "state").exists()
    (tmp_path / "no-roots").mkdir()
    no_roots = {"SSL_CERT_FILE": "/dev/null", "SSL_CERT_DIR": str(tmp_path / "no-roots")}
    assert "install the package ca-certificates" in init(database, blobs, env=no_roots)
    assert "percent-encode" in init(database + "?hunter2=%zz", blobs, status=2)
    plain = "postgresql://fedge@" + database.partition("@")[2], "s3://" + blobs.partition("@")[2].partition("?")[0]
    env = {"PGPASSWORD": PASSWORD, "AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
    assert init(*plain, status=0, env=env | {"AWS_ENDPOINT_URL": blobs.rpartition("=")[2]}) == ""
    run("fedge-coordinator", "add-host", "y", "--state-dir", tmp_path / "state")
    (tmp_path / "state").rename(tmp_path / "first")
    assert "give --cluster a copy" in init(database, blobs)


def test_without_the_extra_the_error_says_how_to_get_it(tmp_path):
    code = "import sys; sys.modules['psycopg'] = None; from fedge_coordinator.cli import main; main()"
    urls = ("--database", "postgresql://127.0.0.1:5/db", "--blobs", "s3://k:s@bucket?endpoint=http://127.0.0.1:5")
    command = [sys.executable, "-c", code, "init", "--state-dir", tmp_path / "state", "--host", "x", *urls]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "pip install '.[cluster]'" in done.stderr and not (tmp_path / "state").exists()
