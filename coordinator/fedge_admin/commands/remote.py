"""What the commands that call a coordinator share."""

from typing import TYPE_CHECKING, Annotated

import typer

from fedge_admin.profile import profile_path

if TYPE_CHECKING:
    from fedge_admin.client import Client

JobName = Annotated[str, typer.Argument(metavar="JOB", help="An id, or a name for its newest run.")]


def connect() -> "Client":
    from fedge_admin.client import Client

    return Client(profile_path())
