"""What the three commands share: options, and errors as one line with the right exit status."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedge import __version__
from fedge.errors import BadInput, FedgeError
from fedge.text import check_name, printable

StateDir = Annotated[
    Path | None,
    typer.Option("--state-dir", metavar="DIR", help="Default: systemd's STATE_DIRECTORY, else the XDG state folder."),
]
MetricsAddress = Annotated[str | None, typer.Option("--metrics", metavar="HOST:PORT|off", help="Default: loopback.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
Datasets = Annotated[list[str] | None, typer.Option("--dataset", metavar="NAME=PATH", help="May be repeated.")]
TokenArgument = Annotated[str, typer.Argument(help="The token, a file that holds it, or - for standard input.")]


def new_app(description: str, *, top_level: bool = False) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=top_level,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def run_app(app: typer.Typer) -> None:
    # gRPC's own log lines would repeat, less clearly, what fedge says. Nothing here forks without exec.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    # The system's resolver also knows mDNS names, such as coordinator.local.
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
    # Looking for them costs every start some time and memory.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")
    # NumPy works on slices too small to share between threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if sys.argv[1:] == ["--version"]:
        return print(__version__)
    try:
        app()
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
        is_wrong_path = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        _exit_with((BadInput if is_wrong_path else FedgeError)(problem))
    except FedgeError as error:
        _exit_with(error)


def _exit_with(error: FedgeError) -> None:
    print(f"error: {printable(str(error))}", file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": str(error)}))
    sys.exit(error.exit_status)


def parse_pairs(pairs: list[str] | None, option: str, form: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for pair in pairs or ():
        key, _, value = pair.partition("=")
        if not value or key in parsed:
            raise BadInput(f"{option} takes {form}, with each name once, not {pair!r}")
        parsed[check_name(key)] = value
    return parsed


def parse_datasets(pairs: list[str] | None) -> dict[str, Path]:
    paths = {name: Path(path).expanduser() for name, path in parse_pairs(pairs, "--dataset", "NAME=PATH").items()}
    for name, path in paths.items():
        if not path.exists():
            raise BadInput(f"--dataset {name}: {path} does not exist")
    return {name: path.absolute() for name, path in paths.items()}
