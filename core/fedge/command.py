"""What the three commands share: options, and errors as one line with the right exit status."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedge import __version__
from fedge.errors import BadInput, FedgeError
from fedge.text import check_name, printable

StateDir = Annotated[
    Path | None,
    typer.Option("--state-dir", metavar="DIR", help="Default: systemd's STATE_DIRECTORY, else the XDG state folder."),
]
MetricsAddress = Annotated[
    str | None,
    typer.Option("--metrics", metavar="HOST:PORT|off", help="Where Prometheus scrapes it. Default: loopback."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout.")]
Datasets = Annotated[
    list[str] | None,
    typer.Option("--dataset", metavar="NAME=PATH", help="Where the data that jobs call NAME is. May be repeated."),
]
TokenArgument = Annotated[
    str, typer.Argument(metavar="TOKEN", help="The token, a file that holds it, or - for standard input.")
]
# Typer names only this subclass of its parser's errors.
_UsageError: Any = typer.BadParameter.__base__


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(__version__)
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]


def _before_any_command(version: Version = False) -> None:
    pass


def new_app(description: str, *, top_level: bool = False) -> typer.Typer:
    return typer.Typer(
        callback=_before_any_command if top_level else None,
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
    try:
        sys.exit(app(standalone_mode=False))
    except _UsageError as error:
        # Given nothing, a group's complaint is its help page. typer does not export that class.
        if type(error).__name__ == "NoArgsIsHelpError":
            error.show()
            sys.exit(error.exit_code)
        _exit_with(BadInput(_explain_usage(error)))
    except typer.Abort:
        sys.exit(1)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
        is_wrong_path = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        _exit_with((BadInput if is_wrong_path else FedgeError)(problem))
    except FedgeError as error:
        _exit_with(error)


def _explain_usage(error: Any) -> str:
    problem: str = error.format_message().rstrip(".")
    problem = problem[:1].lower() + problem[1:]
    if not error.ctx:
        return problem
    path = error.ctx.command_path
    # Such as `fedge submit`, for `fedge job submit`.
    meant = [
        f"`{path} {group} {name}`"
        for group, members in getattr(error.ctx.command, "commands", {}).items()
        for name in getattr(members, "commands", ())
        if problem.startswith(f"no such command {name!r}")
    ]
    if meant:
        return f"{problem.partition('. ')[0]}; did you mean {' or '.join(meant)}?"
    return problem if problem.endswith("?") else f"{problem}; see `{path} --help`"


def _exit_with(error: FedgeError) -> None:
    print(f"error: {printable(str(error))}", file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": str(error), "code": error.code}))
    sys.exit(error.exit_status)


def parse_pairs(pairs: list[str] | None, option: str, form: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for pair in pairs or ():
        key, _, value = pair.partition("=")
        if not value:
            raise BadInput(f"{option} takes {form}, not {pair!r}")
        if key in parsed:
            raise BadInput(f"{option} has {key!r} twice; give each name once")
        parsed[check_name(key)] = value
    return parsed


def parse_datasets(pairs: list[str] | None) -> dict[str, Path]:
    form = "NAME=PATH, where NAME is the `dataset` in job.toml"
    paths = {name: Path(path).expanduser() for name, path in parse_pairs(pairs, "--dataset", form).items()}
    for name, path in paths.items():
        if not path.exists():
            raise BadInput(f"--dataset {name}: {path} does not exist; give the data's folder or file")
    return {name: path.absolute() for name, path in paths.items()}
