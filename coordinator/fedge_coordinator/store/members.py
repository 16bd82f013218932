"""Agents, people, their tokens, and the audit log."""

import hashlib
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from fedge.errors import BadInput, FedgeError
from fedge.link.identity import Subject
from fedge.text import timestamp
from fedge_coordinator.store.database import Database, write_audit
from fedge_coordinator.store.tables import audit, holdings, members, tokens

# People's roles, each with the powers of those before it.
PEOPLE = ("viewer", "operator", "admin")
AGENT = "agent"
_NO_DESCRIPTION: dict[str, Any] = {"about": "{}", "online": False, "last_seen": None}


class Refused(FedgeError):
    """The caller may not do this."""


@dataclass(frozen=True)
class Member:
    id: str
    name: str
    role: str
    joined: float
    revoked: float | None = None
    join_proof: str | None = None
    oldest_generation: int = 0
    expires: float = 0
    root: str = ""
    online: bool = False
    last_seen: float | None = None
    about: str = "{}"
    key_in_use: str | None = None
    deleted: float | None = None

    def has_superseded(self, subject: Subject) -> bool:
        """Of two renewals of one certificate, only that which is used first counts."""
        is_a_fork = bool(self.key_in_use and subject.key) and subject.key != self.key_in_use
        return subject.generation < self.oldest_generation + is_a_fork

    def has_yet_to_use(self, subject: Subject) -> bool:
        return not self.revoked and subject.generation >= self.oldest_generation + bool(self.key_in_use)


def new_member(name: str, role: str, join_proof: str | None = None) -> Member:
    return Member(secrets.token_hex(8), name, role, time.time(), join_proof=join_proof)


class MemberStore:
    def __init__(self, database: Database) -> None:
        self.database = database

    def all(self) -> list[Member]:
        # Sorted here, since each database has its own alphabet.
        return sorted((Member(*row) for row in self.database.rows(select(members))), key=lambda m: (m.name, m.joined))

    def listed(self, are_agents: bool) -> dict[str, Member]:
        """By name: the enrolment that is not revoked, or else the newest."""
        shown = (member for member in self.all() if (member.role == AGENT) == are_agents and not member.deleted)
        return {member.name: member for member in sorted(shown, key=lambda m: (m.name, not m.revoked))}

    def get(self, member_id: str) -> Member | None:
        rows = self.database.rows(select(members).where(members.c.id == member_id))
        return Member(*rows[0]) if rows else None

    def census(self, role: str) -> tuple[int, int, float | None]:
        """How many have this role, how many of them are revoked, and when the first of the others expires."""
        first_expiry = func.min(members.c.expires).filter(members.c.revoked.is_(None))
        query = select(func.count(), func.count(members.c.revoked), first_expiry).where(members.c.role == role)
        return tuple(self.database.rows(query.where(members.c.deleted.is_(None)))[0])

    def join(self, secret: bytes, name: str, public_key: bytes, as_agent: bool) -> Member:
        """Spend one use of a token, unless this is the same join again."""
        proof = _hashed(secret + public_key)
        with self.database.transaction() as connection:
            token = connection.execute(select(tokens).where(tokens.c.secret_hash == _hashed(secret))).first()
            if not token:
                raise Refused("this coordinator did not issue that token; make one with `fedge token create`")
            namesakes = _named(connection, name)
            for member in namesakes:
                if member.join_proof == proof and not member.revoked and not member.oldest_generation:
                    return member
            _check_token(token, as_agent)
            if any(not member.revoked for member in namesakes):
                raise Refused(f"the name {name!r} is taken; give another --name, or have an admin revoke the old one")
            if any((member.deleted or member.revoked or 0) > token.created for member in namesakes):
                raise Refused(f"{name!r} was revoked or deleted after this token was made; it needs a newer token")
            member = new_member(name, token.role, proof)
            connection.execute(update(tokens).where(tokens.c.id == token.id).values(uses_left=token.uses_left - 1))
            connection.execute(insert(members), asdict(member))
            write_audit(connection, name, "join", name, f"as {token.role}, with token {token.id}")
            return member

    def add(self, member: Member, who: str, action: str) -> Member:
        with self.database.transaction() as connection:
            if not member.revoked and any(not other.revoked for other in _named(connection, member.name)):
                raise Refused(f"the name {member.name!r} belongs to another enrolment; join again with a new token")
            connection.execute(insert(members), asdict(member))
            write_audit(connection, who, action, member.name, f"as {member.role}")
        return member

    def change(self, changes: Sequence[Mapping[str, Any]]) -> None:
        """Each change has the same columns, and names its member under "member"."""
        with self.database.transaction() as connection:
            not_deleted = update(members).where(members.c.deleted.is_(None))
            connection.execute(not_deleted.where(members.c.id == bindparam("member")), changes)

    def take_into_use(self, subject: Subject, root: str) -> Member:
        """Supersede the member's other certificates, unless one of them has superseded this one."""
        its_row = members.c.id == subject.id
        with self.database.transaction() as connection:
            member = Member(*connection.execute(select(members).where(its_row)).one())
            if not member.has_yet_to_use(subject):
                return member
            used: dict[str, Any] = {"oldest_generation": subject.generation, "key_in_use": subject.key}
            used |= {"expires": subject.expires, "root": root}
            connection.execute(update(members).where(its_row).values(used))
            return replace(member, **used)

    def put(self, changed: Sequence[Member]) -> None:
        """Whole rows, in place of any with their ids."""
        with self.database.transaction() as connection:
            for member in changed:
                connection.execute(delete(members).where(members.c.id == member.id))
                connection.execute(insert(members), asdict(member))
            _drop_holdings_of_deleted(connection)

    def revoke(self, member: Member, who: str) -> None:
        with self.database.transaction() as connection:
            connection.execute(update(members).where(members.c.id == member.id).values(revoked=time.time()))
            write_audit(connection, who, "revoke", member.name, member.role)
            # Or a revoked admin could come back with a token made beforehand.
            theirs = update(tokens).where(tokens.c.created_by == member.name, tokens.c.revoked.is_(None))
            connection.execute(theirs.values(revoked=time.time()))

    def delete_agent(self, name: str, who: str) -> list[Member]:
        """Every enrolment that has had the name."""
        now, theirs = time.time(), (members.c.name == name) & (members.c.role == AGENT) & members.c.deleted.is_(None)
        gone = {"revoked": func.coalesce(members.c.revoked, now), "deleted": now, **_NO_DESCRIPTION}
        with self.database.transaction() as connection:
            connection.execute(update(members).where(theirs).values(gone))
            _drop_holdings_of_deleted(connection)
            write_audit(connection, who, "agent delete", name)
            return [member for member in _named(connection, name) if member.deleted]

    def drop_holdings_of_deleted(self) -> None:
        with self.database.transaction() as connection:
            _drop_holdings_of_deleted(connection)

    def create_token(self, role: str, uses: int, ttl: float, who: str) -> tuple[str, bytes]:
        """The token's id, and its secret, of which only a hash is kept."""
        token_id, secret, now = secrets.token_hex(4), secrets.token_bytes(24), time.time()
        row = {"id": token_id, "secret_hash": _hashed(secret), "role": role, "uses_left": uses}
        with self.database.transaction() as connection:
            # A revocation that came a moment earlier could not take this token with it.
            if (makers := _named(connection, who)) and all(maker.revoked for maker in makers):
                raise Refused(f"{who} has been revoked")
            connection.execute(insert(tokens), {**row, "created": now, "created_by": who, "expires": now + ttl})
            write_audit(connection, who, "token create", token_id, f"role {role}, uses {uses}")
        return token_id, secret

    def usable_tokens(self) -> list[Any]:
        usable = select(tokens).where(
            tokens.c.revoked.is_(None), tokens.c.uses_left > 0, tokens.c.expires > time.time()
        )
        return self.database.rows(usable.order_by(tokens.c.created))

    def revoke_token(self, token_id: str, who: str) -> None:
        with self.database.transaction() as connection:
            if not connection.execute(
                update(tokens).where(tokens.c.id == token_id).values(revoked=time.time())
            ).rowcount:
                raise BadInput(f"there is no token {token_id!r}; `fedge token list` shows their ids")
            write_audit(connection, who, "token revoke", token_id)

    def note(self, who: str, action: str, target: str, detail: str = "") -> None:
        with self.database.transaction() as connection:
            write_audit(connection, who, action, target, detail)

    def audit(self, limit: int) -> list[Any]:
        return self.database.rows(select(audit).order_by(audit.c.id.desc()).limit(min(limit, 2**31 - 1)))[::-1]


def _named(connection: Connection, name: str) -> list[Member]:
    return [Member(*row) for row in connection.execute(select(members).where(members.c.name == name))]


def _drop_holdings_of_deleted(connection: Connection) -> None:
    deleted = select(members.c.id).where(members.c.deleted.is_not(None))
    connection.execute(delete(holdings).where(holdings.c.member.in_(deleted)))


def _hashed(secret: bytes) -> str:
    # Secrets are long and random, so a fast hash is enough.
    return hashlib.sha256(secret).hexdigest()


def _check_token(token: Any, as_agent: bool) -> None:
    if token.revoked:
        problem = "was revoked"
    elif token.uses_left < 1:
        problem = "has already been used"
    elif token.expires < time.time():
        problem = f"expired at {timestamp(token.expires)}"
    elif as_agent != (token.role == AGENT):
        raise BadInput(
            f"this token is for the role {token.role}: use it with `fedge{' login' if as_agent else '-agent join'}`"
        )
    else:
        return
    raise Refused(f"the token {problem}; make a new one with `fedge token create`")
