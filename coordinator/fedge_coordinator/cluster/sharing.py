"""Keeps the authority, the settings and the approvals the same in every coordinator's state folder.

The common copy is one row, sealed with the key in cluster.toml, so the database can neither read nor forge it. Each
folder remembers what it last agreed on. What has changed here since then is passed on, and all else is taken over.
"""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomli_w
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sqlalchemy import Connection, delete, func, insert, select

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.files import write_durably
from fedge.settings import schema
from fedge.worker import policy
from fedge_coordinator import config
from fedge_coordinator.store.database import Database, Outage
from fedge_coordinator.store.tables import shared
from fedge_coordinator.trust import authority

AGREED_FILE = "agreed.json"
# The keys of coordinator.toml that each machine has for itself.
OWN_KEYS = ("hosts", "port", "listen")
_AUTHORITY, _SETTING, _APPROVED = "authority", "setting ", "approved "
_NONCE_BYTES = 12

Facts = dict[str, Any]


class Sharing:
    def __init__(self, database: Database, key: str) -> None:
        self._database, self._cipher = database, AESGCM(bytes.fromhex(key))

    def is_set_up(self) -> bool:
        """Whether the database holds this installation. One that holds another is refused."""
        has_table = self._database.rows(select(func.to_regclass(shared.name)))[0][0]
        return bool(has_table and self._unseal(self._database.rows(select(shared))))

    def publish(self, connection: Connection, state_dir: Path) -> None:
        """Make this folder's the common copy, whatever that was."""
        self._seal(connection, _read(state_dir))

    def synchronise(self, state_dir: Path) -> None:
        if not self.is_set_up():
            # To start afresh there would let revoked devices back in, and take the bucket's files for orphans.
            raise Outage("the database is empty; put a backup in it with `fedge-coordinator restore`")
        with _alone_in(state_dir):
            here, agreed = _read(state_dir), _read_agreed(state_dir)
            common = self._unseal(self._database.rows(select(shared)))
            if changed := _changed(here, agreed):
                with self._database.transaction() as connection:
                    common = self._unseal(connection.execute(select(shared)).all())
                    common = {name: value for name, value in common.items() if name not in changed}
                    common |= {name: here[name] for name in changed if name in here}
                    self._seal(connection, common)
            _write(state_dir, here, common)
            if agreed != _digests(common):
                write_durably(state_dir / AGREED_FILE, json.dumps(_digests(common)).encode())

    def _seal(self, connection: Connection, facts: Facts) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, json.dumps(facts).encode(), None)
        connection.execute(delete(shared))
        connection.execute(insert(shared), {"sealed": sealed})

    def _unseal(self, rows: Any) -> Facts:
        for (sealed,) in rows:
            with suppress(InvalidTag, ValueError):
                return dict(json.loads(self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)))
            raise FedgeError(
                "the database holds an installation that has another key. To be one of its coordinators, give "
                "--cluster a copy of their cluster.toml; for a new installation, use an empty database"
            )
        return {}


def _changed(here: Facts, agreed: dict[str, str] | None) -> set[str]:
    if agreed is None:
        return set()
    digests = _digests(here)
    changed = {name for name in digests.keys() | agreed.keys() if digests.get(name) != agreed.get(name)}
    # A lost authority.toml is fetched again.
    return changed if _AUTHORITY in here else changed - {_AUTHORITY}


def _read(state_dir: Path) -> Facts:
    """A file that does not load is an error, and so is never passed on."""
    values = config.read_values(state_dir)
    schema.validate(config.Config, values, str(state_dir / config.FILE_NAME))
    facts = {_SETTING + key: value for key, value in values.items() if key not in OWN_KEYS}
    facts |= {_APPROVED + digest: True for digest in policy.approved(state_dir)}
    if (state_dir / authority.FILE_NAME).exists():
        facts[_AUTHORITY] = asdict(authority.Authority.load(state_dir))
    return facts


def _write(state_dir: Path, here: Facts, common: Facts) -> None:
    if _under(_SETTING, here) != _under(_SETTING, common):
        own = {key: value for key, value in config.read_values(state_dir).items() if key in OWN_KEYS}
        write_durably(state_dir / config.FILE_NAME, tomli_w.dumps(own | _under(_SETTING, common)).encode())
    for digest in _under(_APPROVED, common).keys() - _under(_APPROVED, here).keys():
        policy.approve(state_dir, digest)
    for digest in _under(_APPROVED, here).keys() - _under(_APPROVED, common).keys():
        policy.withdraw_approval(state_dir, digest)
    if here.get(_AUTHORITY) != common[_AUTHORITY]:
        authority.Authority(**common[_AUTHORITY]).save(state_dir)


def _under(prefix: str, facts: Facts) -> Facts:
    return {name.removeprefix(prefix): value for name, value in facts.items() if name.startswith(prefix)}


def _digests(facts: Facts) -> dict[str, str]:
    return {name: Blob.of(json.dumps(value, sort_keys=True).encode()).digest for name, value in facts.items()}


def _read_agreed(state_dir: Path) -> dict[str, str] | None:
    with suppress(FileNotFoundError, ValueError):
        return dict(json.loads((state_dir / AGREED_FILE).read_bytes()))
    return None


@contextmanager
def _alone_in(state_dir: Path) -> Iterator[None]:
    """The daemon and a command may both be at it. Neither waits long for the other, which may be frozen."""
    folder, deadline = os.open(state_dir, os.O_RDONLY), time.monotonic() + 2
    try:
        while not _try_lock(folder):
            if time.monotonic() > deadline:
                raise Outage(f"another fedge-coordinator is stuck in {state_dir}")
            time.sleep(0.02)
        yield
    finally:
        os.close(folder)


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
