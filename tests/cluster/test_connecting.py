"""Which servers a coordinator talks to, and which it trusts: cluster.toml alone decides."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import quote

import psycopg
import pytest
from sqlalchemy import text

from fedge.errors import BadInput, FedgeError
from fedge_coordinator.store.database import Outage
from fedge_coordinator.store.postgres import Postgres
from support.cluster import FIRST, SECOND, ClusterFleet
from support.commands import eventually, run
from support.relay import Relay
from support.services import AFAR, DATABASE_PORT, PASSWORD, POOLER_PORT, S3_PORT

pytestmark = pytest.mark.cluster

ADVICE = "sslrootcert=/PATH/TO/ROOT.pem"
SHARED = "behind a pooler in transaction or statement mode"


@pytest.fixture(scope="module")
def name(services):
    return services.new_database()


def is_encrypted(name, hosts, options=""):
    with closing(Postgres(f"postgresql://fedge@{hosts}/{name}?{options}", PASSWORD)) as database:
        return database.rows(text("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))[0][0]


def make_certificate(path):
    """Its own root, for db.test and AFAR."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", path.with_suffix(".key")]
    names = ["-subj", "/CN=db.test", "-addext", f"subjectAltName=DNS:db.test,IP:{AFAR}"]
    path.parent.mkdir(exist_ok=True)
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", path], check=True, capture_output=True)
    return path


def test_a_shells_variables_and_files_change_nothing(services, tmp_path):
    with ClusterFleet(tmp_path, services) as fleet, Relay(S3_PORT) as wrong, Relay(S3_PORT) as right:
        elsewhere, port = f"http://{wrong.address}", wrong.address.rpartition(":")[2]
        (tmp_path / "services").write_text(f"[other]\nhostaddr={AFAR}\n")
        shell = {
            **dict.fromkeys(("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROXY_URL"), elsewhere),
            **dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"), elsewhere),
            **dict.fromkeys(("AWS_SKIP_SIGNATURE", "AWS_VIRTUAL_HOSTED_STYLE_REQUEST", "AWS_REQUEST_PAYER"), "true"),
            "AWS_SESSION_TOKEN": "of-the-shell",
            "AWS_ACCESS_KEY_ID": "other",
            "AWS_SECRET_ACCESS_KEY": "other",
            "PGHOSTADDR": AFAR,
            "PGPORT": port,
            "PGSSLMODE": "require",
            "PGOPTIONS": "-c search_path=other",
            "PGSERVICE": "other",
            "PGSERVICEFILE": str(tmp_path / "services"),
            "PGTZ": "Nowhere/Else",
        }
        database, blobs = services.urls(fleet.database, s3_port=right.address.rpartition(":")[2])
        options = ("--host", "127.0.0.1", "--port", fleet.ports[SECOND], "--database", database, "--blobs", blobs)
        fleet.command(SECOND, "init", *options, env=shell)
        shell |= {"AWS_REGION": "other-1", "PGPASSWORD": "other"}
        fleet.command(SECOND, "backup", tmp_path / "backup.tar", env=shell)
        fleet.command(SECOND, "restore", tmp_path / "backup.tar", env=shell)
        before = right.connections
        fleet.start(SECOND, environment=shell)
        eventually(lambda: right.connections > before)
        assert not wrong.connections and "cannot" not in fleet.log(SECOND)


def test_a_request_to_the_bucket_holds_only_what_was_configured(services, tmp_path):
    """The test is the proxy, so it sees the request."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        database, blobs = services.urls(services.new_database())
        blobs += "&region=mine-1&proxy=" + quote(f"http://me:hunter2@127.0.0.1:{proxy.getsockname()[1]}")
        shell = {"AWS_SESSION_TOKEN": "of-the-shell", "AWS_REGION": "other-1", "NO_PROXY": "*"}
        options = ("--state-dir", tmp_path / "state", "--host", "x", "--database", database, "--blobs", blobs)
        with ThreadPoolExecutor() as pool:
            command = pool.submit(run, "fedge-coordinator", "init", *options, env=shell, status=1)
            proxy.settimeout(60)
            with proxy.accept()[0] as connection:
                request = connection.recv(9999).decode()
                connection.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
                said = command.result().stderr
    assert request.startswith(f"PUT http://127.0.0.1:{S3_PORT}/models/") and "proxy-authorization" in request
    assert "/mine-1/s3/" in request and "of-the-shell" not in request
    assert "through the proxy 127.0.0.1" in said and "407" in said and "hunter2" not in said


def test_nothing_comes_from_the_home_folder(services, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".pgpass").touch(0o600)
    (tmp_path / ".pgpass").write_text("*:*:*:*:" + PASSWORD.replace(":", "\\:"))
    psycopg.connect(url := f"postgresql://fedge@127.0.0.1/{name}").close()
    with pytest.raises(Outage, match="no password supplied"):
        Postgres(url)
    Postgres(f"{url}?passfile={tmp_path}/.pgpass").close()
    with pytest.raises(BadInput, match="service files are not read"):
        Postgres(f"{url}?service=other")
    own = make_certificate(tmp_path / ".postgresql/root.crt")
    (tmp_path / ".postgresql/postgresql.crt").write_text("another program's")
    with services.configured(ssl="on", ssl_cert_file=own, ssl_key_file=own.with_suffix(".key")):
        assert is_encrypted(name, AFAR, "sslmode=require")
        with pytest.raises(Outage, match=ADVICE):
            is_encrypted(name, AFAR)


def test_a_server_without_tls_is_used_only_on_this_machine_or_by_choice(services, name):
    for hosts, options in (
        ("127.0.0.1", ""),
        ("localhost", ""),
        ("%40fedge", ""),
        ("db.test", "hostaddr=127.0.0.1"),
        (f"{AFAR},127.0.0.1", ""),
        (AFAR, "sslmode=disable"),
        (AFAR, "sslmode=prefer"),
    ):
        assert not is_encrypted(name, hosts, options)
    for hosts, options in (
        (AFAR, ""),
        (AFAR, "sslmode="),
        ("", f"hostaddr={AFAR}"),
        ("localhost", f"hostaddr={AFAR}"),
        (f"127.0.0.1:5,{AFAR}:{DATABASE_PORT}", ""),
        (f"{AFAR}:{DATABASE_PORT},127.0.0.1:5", ""),
    ):
        with pytest.raises(Outage, match=f"does not support SSL.*{ADVICE}"):
            is_encrypted(name, hosts, options)


def test_a_certificate_must_have_a_known_root_and_the_hosts_name(services, name, tmp_path, monkeypatch):
    own, other = make_certificate(tmp_path / "own.pem"), make_certificate(tmp_path / "other.pem")
    with services.configured(ssl="on", ssl_cert_file=own, ssl_key_file=own.with_suffix(".key")):
        for hosts, options in (
            (AFAR, f"sslrootcert={own}"),
            ("db.test", f"hostaddr={AFAR}&sslrootcert={own}"),
            ("", f"hostaddr={AFAR}&sslrootcert={own}"),
            ("wrong.test", f"hostaddr={AFAR}&sslrootcert={own}&sslmode=verify-ca"),
            (AFAR, "sslmode=require"),
            ("127.0.0.1", ""),
        ):
            assert is_encrypted(name, hosts, options)
        for hosts, options in (
            (AFAR, ""),
            (AFAR, f"sslrootcert={other}"),
            (AFAR, f"sslrootcert={tmp_path}/missing.pem"),
            ("wrong.test", f"hostaddr={AFAR}&sslrootcert={own}"),
            ("127.0.0.1", f"sslrootcert={own}&sslmode=verify-full"),
        ):
            with pytest.raises(Outage, match=ADVICE):
                is_encrypted(name, hosts, options)
        for hosts, options in ((AFAR, f"sslrootcert={own}&password=wrong"), (f"{AFAR}:5", "")):
            with pytest.raises(Outage) as caught:
                is_encrypted(name, hosts, options)
            assert ADVICE not in str(caught.value)
        monkeypatch.setenv("SSL_CERT_FILE", str(own))
        assert is_encrypted(name, AFAR) and is_encrypted(name, AFAR, "sslrootcert=system")


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize(("sessions", "in_turn"), [(1, 0), (2, 1), (5, 0), (5, 1)])
def test_a_pooler_that_lends_sessions_out_is_refused(services, name, mode, sessions, in_turn):
    url = services.urls(name, POOLER_PORT)[0]
    with services.pooler(pool_mode=mode, default_pool_size=sessions, server_round_robin=in_turn):
        with ThreadPoolExecutor(sessions) as pool, ExitStack() as stack:
            others = [stack.enter_context(psycopg.connect(url, autocommit=True)) for _ in range(sessions)]
            list(pool.map(lambda other: other.execute("SELECT pg_sleep(0.3)"), others))
        with pytest.raises(FedgeError, match=SHARED):
            Postgres(url)


def test_a_pool_of_one_session_will_do(services, name):
    url = services.urls(name, POOLER_PORT)[0]
    with services.pooler(pool_mode="session", default_pool_size=1), closing(Postgres(url)) as database:
        assert database.try_to_lead()


def test_commands_refuse_a_transaction_pool_and_a_session_pool_carries_a_takeover(services, tmp_path):
    with ClusterFleet(tmp_path, services) as fleet:
        fleet.urls = lambda name=FIRST: services.urls(fleet.database, POOLER_PORT)
        with services.pooler(pool_mode="session"):
            fleet.found()
            fleet.add_second()
            fleet.start(FIRST)
            fleet.start(SECOND)
            assert fleet.roles() == (FIRST, SECOND)
            fleet.command(SECOND, "backup", tmp_path / "backup.tar")
            fleet.kill(FIRST)
            eventually(lambda: fleet.get(SECOND, "/leader")[0] == 200, 15)
            fleet.stop(SECOND)
        with services.pooler(pool_mode="transaction"):
            for folder, command in (
                ("new", ("init", "--host", "x", *fleet.options())),
                (FIRST, ("restore", tmp_path / "backup.tar")),
                (FIRST, ("run", "--metrics", "off")),
            ):
                assert SHARED in fleet.command(folder, *command, status=1, timeout=60).stderr
            assert not (tmp_path / "new").exists()
