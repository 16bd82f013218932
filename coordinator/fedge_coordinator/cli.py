"""The `fedge-coordinator` command. Each subcommand imports what it needs, which keeps --help quick."""

import json
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedge.command import AsJson, MetricsAddress, StateDir, new_app, run_app
from fedge.daemon.state import check_state_dir, find_state_dir, lock_state_dir
from fedge.link.address import DEFAULT_PORT
from fedge.text import count, printable, timestamp

METRICS_PORT = 9743

app = new_app("The fedge coordinator: it runs rounds, issues certificates and exports models.", top_level=True)

BackupFile = Annotated[Path, typer.Argument(metavar="FILE", help="A tar archive, such as fedge.tar.")]
DatabaseUrl = Annotated[
    str | None, typer.Option("--database", metavar="URL", help="postgresql://USER@HOST/NAME, or a file that holds it.")
]
BlobsUrl = Annotated[
    str | None, typer.Option("--blobs", metavar="URL", help="s3://BUCKET/PREFIX, or a file that holds it.")
]
ClusterFile = Annotated[
    str | None,
    typer.Option("--cluster", metavar="FILE", help="Another coordinator's cluster.toml, or - for standard input."),
]


@app.command()
def init(
    host: Annotated[
        list[str], typer.Option(metavar="NAME", help="A name or address by which devices dial it. May be repeated.")
    ],
    state_dir: StateDir = None,
    port: Annotated[int, typer.Option(metavar="N", help="Devices dial it, and enrol on the next.")] = DEFAULT_PORT,
    certificate_lifetime: Annotated[
        str, typer.Option(metavar="DURATION", help="Certificates renew at two thirds of it.")
    ] = "7d",
    database: DatabaseUrl = None,
    blobs: BlobsUrl = None,
    cluster: ClusterFile = None,
) -> None:
    """Make the certificate authority and the first admin's profile. With --cluster, set up a standby."""
    from fedge_coordinator.cluster import credentials
    from fedge_coordinator.installation import ADMIN_PROFILE, initialise

    folder = _folder(state_dir)
    shared = credentials.from_options(folder, database, blobs, cluster)
    settings = {"hosts": host, "port": port, "certificate_lifetime": certificate_lifetime}
    if initialise(folder, settings, shared, joins=bool(cluster)):
        print(f"Set up {folder}. Next:\n  fedge-coordinator run --state-dir {folder}")
        print(f"  export FEDGE_PROFILE={folder / ADMIN_PROFILE}\n  fedge token create")
        if database:
            print(f"For a standby, copy {folder / credentials.FILE_NAME} to it, and run there:")
            print(f"  fedge-coordinator init --host NAME --cluster {credentials.FILE_NAME}")
    else:
        print(f"{folder} is already set up, and nothing was changed. To add a name: fedge-coordinator add-host NAME")


@app.command()
def run(state_dir: StateDir = None, metrics: MetricsAddress = None) -> None:
    """Serve until SIGTERM. Unfinished jobs go on from their last round. In a cluster, stand by while another leads."""
    from fedge.daemon.logs import start_logging
    from fedge.daemon.metrics import serve_metrics
    from fedge.daemon.service import run_service
    from fedge_coordinator.daemon import run_coordinator

    folder = _folder(state_dir)
    check_state_dir(folder, "coordinator")
    with lock_state_dir(folder, "coordinator"):
        start_logging("coordinator")
        # One descriptor for each agent.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        run_service(run_coordinator(folder, serve_metrics(metrics, METRICS_PORT)))


@app.command()
def backup(file: BackupFile, state_dir: StateDir = None) -> None:
    """Write everything, the authority's key included, to one file. The coordinator may be running."""
    from fedge_coordinator.backup import back_up

    _tidy_up_when_stopped()
    for damage in back_up(_folder(state_dir), file):
        print(f"warning: left out, since {damage}", file=sys.stderr)
    print(f"Wrote {file}. It holds the certificate authority's key: keep it as safe as the coordinator.")


@app.command()
def restore(
    file: BackupFile,
    state_dir: StateDir = None,
    database: DatabaseUrl = None,
    blobs: BlobsUrl = None,
    cluster: ClusterFile = None,
) -> None:
    """Put a backup in place, with every coordinator stopped. With --database and --blobs, move it there."""
    from fedge_coordinator import backup
    from fedge_coordinator.cluster import credentials

    _tidy_up_when_stopped()
    folder = _folder(state_dir)
    done = backup.restore(file, folder, credentials.from_options(folder, database, blobs, cluster))
    print(f"Restored the backup of {timestamp(done.made)}.")
    if done.set_aside:
        print(f"What it replaced is in {done.set_aside}; delete that once you are sure.")
    print("\n".join(done.carried.describe()))


@app.command()
def verify(state_dir: StateDir = None, as_json: AsJson = False) -> None:
    """Check the database, the authority and every stored model. Exits 1 on any damage. It may be running."""
    from fedge_coordinator import verification
    from fedge_coordinator.installation import open_store

    _tidy_up_when_stopped()
    folder = _folder(state_dir)
    with open_store(folder) as store:
        findings = list(map(str, verification.verify(store, folder)))
    if as_json:
        print(json.dumps({"sound": not findings, "findings": findings}))
    else:
        verdict = f"Found {count(len(findings), 'problem')}." if findings else f"All that {folder} stores is sound."
        print(printable("\n".join([*findings, verdict])))
    raise typer.Exit(1 if findings else 0)


@app.command()
def add_host(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="Host names or IP addresses.")],
    state_dir: StateDir = None,
) -> None:
    """Add names or addresses to the coordinator's certificate. Nothing restarts, and nobody enrols again."""
    from fedge_coordinator.installation import add_hosts

    print(f"The coordinator's certificate now names {', '.join(add_hosts(_folder(state_dir), names))}.")


@app.command()
def recover_admin(
    state_dir: StateDir = None,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The admin's name.")] = "admin",
) -> None:
    """Write a new admin.toml, for when the last admin's profile is lost."""
    from fedge_coordinator.installation import ADMIN_PROFILE, local_user, open_registrar

    folder = _folder(state_dir)
    with open_registrar(folder) as registrar:
        registrar.make_admin(name, local_user()).save(folder / ADMIN_PROFILE)
    print(f"Wrote {folder / ADMIN_PROFILE}, the profile of {name}.")


@app.command()
def rotate_ca(
    state_dir: StateDir = None,
    finish: Annotated[bool, typer.Option("--finish", help="Stop trusting the old root.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Finish even if some members have not caught up.")] = False,
) -> None:
    """Move to a new root. Both are trusted until you run this again with --finish."""
    from fedge_coordinator.installation import finish_rotation, start_rotation

    if finish:
        finish_rotation(_folder(state_dir), force)
        print("The old root is no longer trusted. Make a new backup.")
    else:
        start_rotation(_folder(state_dir))
        print("Both roots are trusted. Agents move over as they connect, and people with `fedge renew`.")
        print("Make a new backup, and later run: fedge-coordinator rotate-ca --finish")


@app.command()
def approve(
    job_hash: Annotated[str, typer.Argument(metavar="HASH", help="As `fedge check` prints it.")],
    state_dir: StateDir = None,
) -> None:
    """Let one job's code run here. It holds even where coordinator.toml, or a kernel with no sandbox, would refuse."""
    from fedge_coordinator import installation

    installation.approve(_folder(state_dir), job_hash)
    print("Approved.")


def _tidy_up_when_stopped() -> None:
    """Unlike Ctrl-C, these would end the process with its drafts and snapshots in place."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _folder(given: Path | None) -> Path:
    return find_state_dir(given, "coordinator")


def main() -> None:
    os.umask(0o077)
    run_app(app)
