"""What the commands that call a coordinator share."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from fedge.errors import BadInput, FedgeError
from fedge_admin.output import note
from fedge_admin.profile import profile_path

if TYPE_CHECKING:
    from fedge_admin.client import Client

JobName = Annotated[str, typer.Argument(metavar="JOB", help="An id, or a name for its newest run.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


def connect() -> "Client":
    from fedge_admin.client import Client

    return Client(profile_path())


def confirm_deletion(what: str) -> None:
    """Say `what` would go, and return only if the user agrees."""
    note(what)
    print("This cannot be undone. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not answer:
        note("")
        raise BadInput("nothing was deleted, as nobody answered; add --yes")
    if answer.strip().lower() not in ("y", "yes"):
        raise FedgeError("nothing was deleted")
