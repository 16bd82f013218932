"""Real PostgreSQL and SeaweedFS, and only ever in a network that has nothing but loopback."""

import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import pytest

from support.commands import eventually

DATABASE_PORT, REPLICA_PORT, POOLER_PORT, S3_PORT, BUCKET = 5432, 5433, 6432, 8333, "models"
# Each has characters that mean something in a URL.
PASSWORD, KEY_ID, SECRET = "hunter2@of/the:db", "FEDGETESTKEYID", "hunter2+of/the+bucket"
# The database also listens here. It is an address of this network's own interface, but not one of loopback.
AFAR = "192.0.2.1"
# PostgreSQL will not run as root. In a user namespace of its own, the same user has another number.
_NOT_ROOT = ["unshare", "--map-user=1000", "--map-group=1000"]
_numbers = itertools.count(1)


class Services:
    def __init__(self, folder):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.skip("`make test-cluster` runs it, in a network of its own")
        self._folder, self._weed = folder, os.environ.get("WEED") or shutil.which("weed")
        self._tools = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
        assert self._tools and self._weed, "this needs Debian's postgresql, and SeaweedFS's weed on the PATH or in WEED"
        self.processes = {}
        # SeaweedFS names sockets in /tmp after these, and another run may share /tmp.
        first = random.SystemRandom().randrange(61000, 65000, 4)
        self._grpc_ports = {part: first + n for n, part in enumerate(("master", "volume", "filer", "s3"))}

    def __enter__(self):
        self._start_s3()
        (self._folder / "password").write_text("superuser")
        options = ["--no-sync", "--encoding=UTF8", "--locale=C", "--auth=scram-sha-256", "--username=postgres"]
        initdb = [f"{self._tools}/initdb", *options, "--pwfile=password", "postgres"]
        subprocess.run([*_NOT_ROOT, *initdb], cwd=self._folder, check=True, capture_output=True)
        with (self._folder / "postgres/pg_hba.conf").open("a") as rules:
            rules.write(f"host all all {AFAR}/32 scram-sha-256\n")
        subprocess.run(["ip", "address", "replace", f"{AFAR}/32", "dev", "lo"], check=True)
        self.start_database()
        self.sql("postgres", f"CREATE ROLE fedge LOGIN PASSWORD '{PASSWORD}'")
        eventually(lambda: _is_open(S3_PORT), 90)
        shell = [self._weed, "shell", f"-master=127.0.0.1:9333.{self._grpc_ports['master']}"]
        subprocess.run(shell, input=f"s3.bucket.create -name {BUCKET}\n", text=True, check=True, capture_output=True)
        # It stalls once, soon after the first file, until its master has warmed up.
        for _ in range(3):
            eventually(self._takes_a_file)
        return self

    def __exit__(self, *_):
        self.crash_database()
        self.processes["s3"].kill()
        self.processes["s3"].wait()
        for part, port in self._grpc_ports.items():
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def new_database(self, options=""):
        self.sql("postgres", f"CREATE DATABASE {(name := f'fleet{next(_numbers)}')} OWNER fedge {options}")
        return name

    def urls(self, name, database_port=DATABASE_PORT, s3_port=S3_PORT):
        """For --database and --blobs."""
        return (
            f"postgresql://fedge:{quote(PASSWORD, safe='')}@127.0.0.1:{database_port}/{name}",
            f"s3://{KEY_ID}:{SECRET}@{BUCKET}/{name}?endpoint=http://127.0.0.1:{s3_port}",
        )

    def sql(self, name, statement):
        import psycopg

        with psycopg.connect(self._as_superuser(name), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def dump(self, name):
        command = [f"{self._tools}/pg_dump", self._as_superuser(name)]
        return subprocess.run(command, check=True, capture_output=True).stdout

    def bucket(self, prefix):
        from obstore.store import S3Store

        keys = {"access_key_id": KEY_ID, "secret_access_key": SECRET, "endpoint": f"http://127.0.0.1:{S3_PORT}"}
        return S3Store(BUCKET, prefix=prefix, client_options={"allow_http": True}, **keys)

    def objects(self, prefix):
        return sorted(each["path"] for page in self.bucket(prefix).list() for each in page)

    def start_database(self):
        settings = ["-c", f"listen_addresses=127.0.0.1,{AFAR}", "-c", "unix_socket_directories=@fedge"]
        self._start("database", *_NOT_ROOT, f"{self._tools}/postgres", "-D", "postgres", *settings)
        is_ready = [f"{self._tools}/pg_isready", "--quiet", "--host=127.0.0.1"]
        eventually(lambda: not subprocess.run(is_ready).returncode)

    def crash_database(self):
        """With no checkpoint, so the next start recovers from the log."""
        self.processes["database"].send_signal(signal.SIGQUIT)
        self.processes["database"].wait()

    @contextmanager
    def replica(self):
        """A streaming replica named `spare`, for as long as this lasts. It is the same one each time."""
        source = f"{self._as_superuser('postgres')}?application_name=spare"
        if not (self._folder / "replica").exists():
            options = [
                "--pgdata=replica",
                "--write-recovery-conf",
                "--checkpoint=fast",
                "--no-sync",
                "--dbname",
                source,
            ]
            subprocess.run([*_NOT_ROOT, f"{self._tools}/pg_basebackup", *options], cwd=self._folder, check=True)
        settings = ["-c", "listen_addresses=", "-c", "unix_socket_directories=@replica", "-p", str(REPLICA_PORT)]
        self._start("replica", *_NOT_ROOT, f"{self._tools}/postgres", "-D", "replica", *settings)
        try:
            eventually(lambda: self.sql("postgres", "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"))
            yield
        finally:
            self.processes["replica"].send_signal(signal.SIGQUIT)
            self.processes["replica"].wait()

    @contextmanager
    def pooler(self, **settings):
        """PgBouncer, on POOLER_PORT."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "this needs pgbouncer"
        (self._folder / "users").write_text(f'"fedge" "{PASSWORD}"\n')
        settings |= {"listen_addr": "127.0.0.1", "listen_port": POOLER_PORT, "unix_socket_dir": ""}
        settings |= {"auth_type": "scram-sha-256", "auth_file": "users"}
        lines = ["[databases]", f"* = host=127.0.0.1 port={DATABASE_PORT}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self._folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        self._start("pooler", *_NOT_ROOT, program, "pgbouncer.ini")
        try:
            eventually(lambda: _is_open(POOLER_PORT))
            yield
        finally:
            self.processes["pooler"].kill()
            self.processes["pooler"].wait()

    @contextmanager
    def configured(self, **settings):
        """The database's server has these settings for as long as this lasts."""
        try:
            for name, value in settings.items():
                self.sql("postgres", f"ALTER SYSTEM SET {name} = '{value}'")
            self._reload()
            yield
        finally:
            for name in settings:
                self.sql("postgres", f"ALTER SYSTEM RESET {name}")
            self._reload()

    def _reload(self):
        before = self.sql("postgres", "SELECT pg_conf_load_time()")
        self.sql("postgres", "SELECT pg_reload_conf()")
        eventually(lambda: self.sql("postgres", "SELECT pg_conf_load_time()") != before)

    def _as_superuser(self, name):
        return f"postgresql://postgres:superuser@127.0.0.1:{DATABASE_PORT}/{name}"

    def _start_s3(self):
        (self._folder / "s3").mkdir()
        user = {"name": "fedge", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}]}
        actions = ["Read", "Write", "List"]
        (self._folder / "s3.json").write_text(json.dumps({"identities": [user | {"actions": actions}]}))
        options = "-dir=s3 -ip=127.0.0.1 -master.telemetry=false -master.electionTimeout=1s -volume.max=100"
        s3 = f"-s3 -s3.config=s3.json -s3.port={S3_PORT} -s3.port.iceberg=0 -volume.minFreeSpace=100MiB"
        sockets = ["-filer.localSocket=filer.socket", "-s3.localSocket=s3.socket"]
        ports = [f"-{part}.port.grpc={port}" for part, port in self._grpc_ports.items()]
        # One volume, since it holds up writes while it makes more.
        command = ["env", "WEED_MASTER_VOLUME_GROWTH_COPY_1=1", self._weed, "server"]
        self._start("s3", *command, *options.split(), *s3.split(), *sockets, *ports)

    def _takes_a_file(self):
        from obstore.exceptions import BaseError

        with suppress(BaseError, FileNotFoundError):
            return self.bucket("warm-up").put("file", bytes(2**17))
        return None

    def _start(self, name, *command):
        with (self._folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
