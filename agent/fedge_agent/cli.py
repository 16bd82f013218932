"""The `fedge-agent` command. Each subcommand imports what it needs, which keeps the daemon small."""

import json
import os
import socket
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fedge import command
from fedge.command import AsJson, Datasets, MetricsAddress, StateDir, TokenArgument
from fedge.daemon.state import check_state_dir, find_state_dir, lock_state_dir, prepare_state_dir
from fedge.errors import BadInput
from fedge.files import write_durably
from fedge.settings import schema
from fedge.text import check_name, printable
from fedge_agent.predict import predict

METRICS_PORT = 9744

ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Default: agent.toml in the state folder.")
]

app = command.new_app("The fedge agent: it trains on this device's data, which never leaves it.", top_level=True)


@app.command()
def join(
    token: TokenArgument,
    state_dir: StateDir = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Default: this machine's host name.")
    ] = None,
    dataset: Datasets = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="For jobs to select by.")] = None,
    coordinator: Annotated[list[str] | None, typer.Option(metavar="HOST:PORT", help="Default: the token's.")] = None,
    proxy: Annotated[str | None, typer.Option(metavar="URL", help="Default: https_proxy.")] = None,
    config_file: ConfigFile = None,
    replace: Annotated[bool, typer.Option("--replace", help="Give up the identity that this device has.")] = False,
) -> None:
    """Make a key on this device, have it certified, and write the owner's settings."""
    from fedge.link import enrol
    from fedge.link.identity import Identity
    from fedge.link.token import decode_token, read_token
    from fedge_agent import config

    folder, token = find_state_dir(state_dir, "agent"), read_token(token)
    identity_file, path = folder / config.IDENTITY_FILE, config_file or folder / config.FILE_NAME
    name = check_name(name or socket.gethostname()[:63])
    decode_token(token)
    if identity_file.exists() and not replace:
        known = Identity.load(identity_file).subject.name
        raise BadInput(f"this device has already joined as {known}; edit {path}, or join anew with --replace")
    # All that can be wrong here is found before the token is spent.
    before = schema.parse_toml(path.read_bytes(), str(path)) if path.exists() else {}
    values: dict[str, Any] = before | ({"coordinator": coordinator} if coordinator else {})
    values |= {"proxy": proxy} if proxy else {}
    datasets = {key: str(value) for key, value in command.parse_datasets(dataset).items()}
    for table, given in (("datasets", datasets), ("labels", command.parse_pairs(label, "--label", "KEY=VALUE"))):
        values |= {table: {**before.get(table, {}), **given}} if given else {}
    checked = schema.validate(config.Config, values, str(path))
    prepare_state_dir(folder, "agent")
    with lock_state_dir(folder, "agent"):
        if not os.access(path.parent, os.W_OK) and (values != before or not path.exists()):
            raise BadInput(f"cannot write {path}; make its folder, or run this as its owner")
        enrol.join(token, name, identity_file, as_agent=True, addresses=checked.coordinator, proxy=checked.proxy)
        if values != before or not path.exists():
            write_durably(path, config.render(values), 0o600 if checked.proxy else 0o644)
    print(f"Joined as {name}. Settings are in {path}. Next:\n  fedge-agent run --state-dir {folder}")


@app.command()
def run(state_dir: StateDir = None, metrics: MetricsAddress = None, config_file: ConfigFile = None) -> None:
    """Work until SIGTERM. SIGHUP reloads the settings."""
    from fedge.daemon.logs import start_logging
    from fedge.daemon.metrics import serve_metrics
    from fedge.daemon.service import run_service
    from fedge_agent import config
    from fedge_agent.daemon import run_agent

    folder = _joined(state_dir)
    with lock_state_dir(folder, "agent"):
        start_logging("agent")
        serve_metrics(metrics, METRICS_PORT)
        run_service(run_agent(folder, config_file or folder / config.FILE_NAME))


@app.command()
def status(state_dir: StateDir = None, as_json: AsJson = False) -> None:
    """Say what the device is doing. Exits 1 if the agent is not running."""
    from fedge_agent.status import read_status

    state = read_status(_joined(state_dir)) or {
        "running": False,
        "doing": "not running; start its service, or `fedge-agent run`",
    }
    print(json.dumps(state) if as_json else printable(f"{state.get('name', 'fedge-agent')}: {state['doing']}"))
    raise typer.Exit(0 if state["running"] else 1)


@app.command()
def doctor(state_dir: StateDir = None, config_file: ConfigFile = None, as_json: AsJson = False) -> None:
    """Check address, TLS, clock, datasets, disk, sandbox and CUDA. Exits 1 if any fails."""
    from fedge.link.identity import Identity
    from fedge_agent import config
    from fedge_agent.doctor import examine

    folder, findings = _joined(state_dir), []
    settings = config.load(config_file or folder / config.FILE_NAME)
    for finding in examine(folder, settings, Identity.load(folder / config.IDENTITY_FILE)):
        findings.append(finding)
        if not as_json:
            print(printable(f"{'ok  ' if finding.ok else 'FAIL'} {finding.check:<9}{finding.detail}"), flush=True)
    if as_json:
        print(json.dumps(list(map(asdict, findings))))
    raise typer.Exit(0 if all(finding.ok for finding in findings) else 1)


@app.command(hidden=True)
def renew(state_dir: StateDir = None, config_file: ConfigFile = None, as_json: AsJson = False) -> None:
    """Get a certificate for a new key. The daemon runs this when it is due."""
    from fedge.link import enrol
    from fedge.link.identity import Identity
    from fedge_agent import config

    folder = _joined(state_dir)
    settings, path = config.load(config_file or folder / config.FILE_NAME), folder / config.IDENTITY_FILE
    with Identity.locked(path) as identity:
        renewed = enrol.renew(identity, path, settings.coordinator, settings.proxy)
    if as_json:
        print(json.dumps({"expires": renewed.subject.expires}))


@app.command()
def approve(
    job_hash: Annotated[str, typer.Argument(metavar="HASH", help="The job's hash.")], state_dir: StateDir = None
) -> None:
    """Let one job's code run here. `fedge check` on your own copy of its folder prints the hash."""
    from fedge.worker import policy

    policy.approve(_joined(state_dir), job_hash)
    print("Approved.")


app.command()(predict)


def _joined(given: Path | None) -> Path:
    folder = find_state_dir(given, "agent")
    check_state_dir(folder, "agent")
    if not (folder / "identity.toml").exists():
        raise BadInput(f"{folder} has no identity; run `fedge-agent join TOKEN` first")
    return folder


def main() -> None:
    os.umask(0o077)
    command.run_app(app)
