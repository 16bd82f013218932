"""Agents, people, their tokens, and the audit log."""

import getpass
import zlib
from typing import Annotated, Any

import typer

from fedge import text
from fedge.command import AsJson, TokenArgument, new_app
from fedge.errors import BadInput
from fedge.files import make_folder
from fedge_admin.commands.remote import Yes, confirm_deletion, connect
from fedge_admin.output import emit, fields, note, table
from fedge_admin.profile import ProfileOption, profile_path

AgentName = Annotated[str, typer.Argument(metavar="NAME", help="As `fedge agent list` shows it.")]
PersonName = Annotated[str, typer.Argument(metavar="NAME", help="As `fedge person list` shows it.")]

agents = new_app("List, revoke and delete devices.")
people = new_app("List and revoke people.")
tokens = new_app("Make, list and revoke join tokens.")


@agents.command("list")
def list_agents(as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Every device, why it sits out or rests if it does, and whether another has the same identity."""
    known = connect().call("ListAgents")
    columns = ["name", "state", "datasets", "labels", "last_seen", "sits_out", "resting"]
    columns += ["clash"] if any(agent.get("clash") for agent in known) else []
    emit(known, as_json, lambda rows: table(rows, columns, "No agents yet: fedge token create"))


@agents.command("show")
def show_agent(name: AgentName, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """All that the coordinator knows of a device."""
    emit(_find_agent(name), as_json, fields)


@agents.command("revoke")
def revoke_agent(name: AgentName, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Shut a device out at once, and drop any update of its that is not committed yet."""
    emit(connect().call("RevokeMember", name=name, is_agent=True), as_json, lambda _: f"Revoked {name}.")


@agents.command("delete")
def delete_agent(name: AgentName, yes: Yes = False, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Revoke a device, stop listing it, and have it remove its models and all that it keeps for jobs."""
    if not yes:
        confirm_deletion(
            f"This revokes and deletes the agent {name}, which is {_find_agent(name)['state']}. When the device next "
            "connects, it removes its promoted models, even one that is in use, its unfinished work, and what it keeps "
            "for jobs, private tensors included. Its data and agent.toml stay."
        )
    emit(connect().call("DeleteAgent", name=name), as_json, lambda _: f"Deleted {name}.")


def _find_agent(name: str) -> dict[str, Any]:
    known = {agent["name"]: agent for agent in connect().call("ListAgents")}
    if name not in known:
        raise BadInput(f"there is no agent {name!r}; {text.suggest(name, known)}")
    return dict(known[name])


@people.command("list")
def list_people(as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Everyone who has logged in."""
    emit(connect().call("ListPeople"), as_json, lambda rows: table(rows, ["name", "role", "state", "joined"]))


@people.command("revoke")
def revoke_person(name: PersonName, as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Shut a person out at once, and revoke the tokens that they made."""
    emit(connect().call("RevokeMember", name=name, is_agent=False), as_json, lambda _: f"Revoked {name}.")


@tokens.command("create")
def create_token(
    uses: Annotated[int, typer.Option(metavar="N", min=1, max=1_000_000, help="How many may join with it.")] = 1,
    ttl: Annotated[str, typer.Option(metavar="DURATION", help="How long it lasts, such as 15m or 7d.")] = "1h",
    role: Annotated[
        str, typer.Option(metavar="agent|viewer|operator|admin", help="All but agent are people.")
    ] = "agent",
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Print a token for `fedge-agent join`, or for a person's `fedge login`."""
    seconds, client = text.parse_duration(ttl), connect()
    # This is the command that follows `fedge-coordinator run &`.
    client.await_start()
    made = client.call("CreateToken", role=role.lower(), uses=uses, ttl_seconds=seconds)
    use = "fedge-agent join" if made["role"] == "agent" else "fedge login"
    note(f"Token {made['id']}, for `{use} TOKEN`: {text.count(uses, 'use')}, until {made['expires']}.")
    emit(made, as_json, lambda made: str(made["token"]))


@tokens.command("list")
def list_tokens(as_json: AsJson = False, _: ProfileOption = None) -> None:
    """The tokens that can still be used."""
    columns = ["id", "role", "uses_left", "expires", "created_by"]
    emit(connect().call("ListTokens"), as_json, lambda rows: table(rows, columns, "No token can be used."))


@tokens.command("revoke")
def revoke_token(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="As `fedge token list` shows it.")],
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Withdraw a token. Those who have joined with it stay."""
    emit(connect().call("RevokeToken", id=token_id), as_json, lambda _: f"Revoked token {token_id}.")


def login(
    token: TokenArgument,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="For the audit log. Default: your user name and a tag.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Give up the profile that is there.")] = False,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Get a certificate of your own, and save it as your profile."""
    from fedge.link import enrol
    from fedge.link.token import decode_token, read_token

    path, token = profile_path(), read_token(token)
    if path.exists() and not replace:
        raise BadInput(f"{path} already holds a profile; give another --profile FILE, or --replace")
    # The tag is the same when a login is tried again, and differs from one token to the next.
    name = text.check_name(name or f"{getpass.getuser()}-{zlib.crc32(decode_token(token)[2]) % 0x10000:04x}")
    make_folder(path.absolute().parent)
    role = enrol.join(token, name, path, as_agent=False).subject.role
    done = {"name": name, "role": role, "profile": str(path)}
    emit(done, as_json, lambda _: f"Logged in as {name}, with the role {role}. Your profile is {path}.")


def renew(as_json: AsJson = False, _: ProfileOption = None) -> None:
    """Renew your certificate now. Any command does so when it is due."""
    client = connect()
    client.renew()
    done: dict[str, Any] = {"certificate_expires": text.timestamp(client.identity.subject.expires)}
    emit(done, as_json, lambda done: f"Renewed until {done['certificate_expires']}.")


def audit(
    limit: Annotated[
        int, typer.Option(metavar="N", min=1, max=10_000_000, help="How many of the newest entries.")
    ] = 1000,
    as_json: AsJson = False,
    _: ProfileOption = None,
) -> None:
    """Who did what, and when."""
    columns = ["time", "who", "action", "target", "detail"]
    emit(connect().call("ReadAudit", limit=limit), as_json, lambda rows: table(rows, columns))
