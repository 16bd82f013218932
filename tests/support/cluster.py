"""A fleet with two coordinators, each with its own links to the database and the bucket."""

import os
import subprocess
import tomllib
from contextlib import ExitStack
from http.client import HTTPConnection

import tomli_w

from fedge.files import write_durably
from fedge.worker.sandbox import landlock_version
from fedge_admin.loopback import free_port_pair
from support.commands import command_line, eventually, run
from support.fleet import Fleet
from support.relay import Relay
from support.services import DATABASE_PORT, S3_PORT

FIRST, SECOND = BOTH = "coordinator", "second"


class ClusterFleet(Fleet):
    """It starts as an embedded installation. `move` or `found` makes it a cluster."""

    def __init__(self, folder, services):
        super().__init__(folder)
        self.services, self.database = services, services.new_database()
        self.ports = {FIRST: self.port, SECOND: free_port_pair()}
        self.metrics_ports = {name: free_port_pair() for name in BOTH}
        self._relays = ExitStack()
        self.to_database = {name: self._relays.enter_context(Relay(DATABASE_PORT)) for name in BOTH}
        self.to_bucket = {name: self._relays.enter_context(Relay(S3_PORT)) for name in BOTH}

    def __exit__(self, *error):
        with self._relays:
            super().__exit__(*error)
        assert not any("hunter2" in self.log(name) for name in self.processes)

    def urls(self, name=FIRST):
        ports = (relays[name].address.rpartition(":")[2] for relays in (self.to_database, self.to_bucket))
        return self.services.urls(self.database, *ports)

    def options(self):
        """--database and --blobs, as files."""
        for name, url in zip(("database", "blobs"), self.urls(), strict=True):
            (self.folder / name).write_text(url + "\n")
            yield from (f"--{name}", self.folder / name)

    def command(self, name, *arguments, **options):
        return run("fedge-coordinator", *arguments, "--state-dir", self.folder / name, **options)

    def found(self):
        (self.folder / FIRST).rename(self.folder / "unused")
        self.command(FIRST, "init", "--host", "127.0.0.1", "--port", self.port, *self.options())
        if not landlock_version():
            self.configure(FIRST, sandbox=False)

    def add_second(self):
        values = tomllib.loads((self.folder / FIRST / "cluster.toml").read_text())
        values |= {"database": self.urls(SECOND)[0], "endpoint": f"http://{self.to_bucket[SECOND].address}"}
        own = ("--host", "localhost", "--port", self.ports[SECOND])
        self.command(SECOND, "init", *own, "--cluster", "-", input=tomli_w.dumps(values))

    def start(self, name, *arguments, environment=None):
        """A coordinator has started once it leads or stands by."""
        if name not in BOTH:
            return super().start(name, *arguments, environment=environment)
        options = ("--state-dir", self.folder / name, "--metrics", f"127.0.0.1:{self.metrics_ports[name]}")
        with self.log_file(name).open("ab") as log:
            self.processes[name] = subprocess.Popen(
                command_line("fedge-coordinator", "run", *options),
                stdout=log,
                stderr=log,
                env=os.environ | (environment or {}),
            )
        return self.wait_until(lambda: self.get(name, "/health")[0] == 200, f"{name} to start", 60)

    def configure(self, name, **settings):
        if name not in BOTH:
            return super().configure(name, **settings)
        path = self.folder / name / "coordinator.toml"
        values = tomllib.loads(path.read_text()) | settings
        return write_durably(path, tomli_w.dumps({k: v for k, v in values.items() if v is not None}).encode())

    def get(self, name, path):
        connection = HTTPConnection("127.0.0.1", self.metrics_ports[name], timeout=1)
        try:
            connection.request("GET", path)
            return (reply := connection.getresponse()).status, reply.read().decode()
        except OSError:
            return None, ""
        finally:
            connection.close()

    def roles(self):
        """The leader and the standby, once there is one of each."""

        def settled():
            leaders = [name for name in BOTH if self.get(name, "/leader")[0] == 200]
            are_ready = all(self.get(name, "/health")[0] == 200 for name in BOTH)
            return are_ready and len(leaders) == 1 and (*leaders, *set(BOTH) - set(leaders))

        roles = eventually(settled, 30)
        # A client's open connection may be to the leader before.
        vars(self).pop("client", None)
        return roles

    def sql(self, statement):
        return self.services.sql(self.database, statement)

    def committed(self, job):
        """Asked of the database, since asking a coordinator would depend on which one answers."""
        return self.sql(f"SELECT coalesce(max(round), -1) FROM rounds WHERE job = '{job}'")[0][0]

    def objects(self):
        return [path.partition("/")[2] for path in self.services.objects(self.database)]

    def files(self):
        return sorted(file for (file,) in self.sql("SELECT file FROM blobs WHERE file IS NOT NULL"))
