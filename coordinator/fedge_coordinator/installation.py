"""What the coordinator's owner does to its state folder. All of it is safe while the coordinator runs."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import tomli_w

from fedge import settings
from fedge.daemon.state import check_state_dir, prepare_state_dir
from fedge.errors import FedgeError
from fedge.files import write_durably
from fedge.text import listing
from fedge_coordinator import config
from fedge_coordinator.store import sqlite
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.trust import authority
from fedge_coordinator.trust.registrar import Registrar

ADMIN_PROFILE = "admin.toml"


def initialise(state_dir: Path, values: dict[str, object]) -> bool:
    """Whether anything was made. Each step is skipped if done, so a second run finishes a first and harms nothing."""
    settings.validate(config.Config, values, "init")
    prepare_state_dir(state_dir, "coordinator")
    if not (state_dir / authority.FILE_NAME).exists():
        write_durably(state_dir / config.FILE_NAME, tomli_w.dumps(values).encode())
        authority.Authority.create().save(state_dir)
    with open_registrar(state_dir) as registrar:
        is_new = not registrar.store.audit(1) or (len(registrar.store.all()) == 1 and not _has_profile(state_dir))
        if is_new:
            registrar.make_admin("admin", local_user()).save(state_dir / ADMIN_PROFILE)
        return is_new


def add_hosts(state_dir: Path, hosts: list[str]) -> list[str]:
    with open_registrar(state_dir) as registrar:
        path = state_dir / config.FILE_NAME
        values = settings.parse_toml(path.read_bytes(), str(path))
        checked = settings.validate(config.Config, {**values, "hosts": [*values["hosts"], *hosts]}, "add-host")
        values["hosts"] = list(dict.fromkeys(checked.hosts))
        write_durably(path, tomli_w.dumps(values).encode())
        registrar.store.note(local_user(), "add host", ", ".join(hosts))
        return list(values["hosts"])


def start_rotation(state_dir: Path) -> None:
    with open_registrar(state_dir) as registrar:
        if registrar.authority.old_root:
            raise FedgeError("a rotation is under way; end it first with `fedge-coordinator rotate-ca --finish`")
        registrar.authority.rotated().save(state_dir)
        registrar.store.note(local_user(), "rotate ca", "start")


def finish_rotation(state_dir: Path, force: bool) -> None:
    with open_registrar(state_dir) as registrar:
        if not registrar.authority.old_root:
            raise FedgeError("no rotation is under way; start one with `fedge-coordinator rotate-ca`")
        root = registrar.authority.root_digest
        behind = [member.name for member in registrar.store.all() if not member.revoked and member.root != root]
        if behind and not force:
            raise FedgeError(
                f"these still hold certificates of the old root: {listing(behind, 20)}. Agents catch up when they "
                "connect, and people with `fedge renew`. With --force they will need new tokens"
            )
        registrar.authority.without_old_root().save(state_dir)
        registrar.store.note(local_user(), "rotate ca", "finish", f"left behind: {listing(behind, 20) or 'nobody'}")


@contextmanager
def open_registrar(state_dir: Path) -> Iterator[Registrar]:
    with open_store(state_dir) as blobs:
        yield Registrar(state_dir, MemberStore(blobs.database))


@contextmanager
def open_store(state_dir: Path) -> Iterator[BlobStore]:
    """The blobs, and with them their database."""
    check_state_dir(state_dir, "coordinator")
    with closing(sqlite.Sqlite(state_dir / sqlite.FILE_NAME)) as database:
        yield BlobStore(database, state_dir)


def local_user() -> str:
    """For the audit log. The colon keeps it apart from any member's name."""
    return f"local:{os.environ.get('SUDO_USER') or os.environ.get('USER') or os.getuid()}"


def _has_profile(state_dir: Path) -> bool:
    return (state_dir / ADMIN_PROFILE).exists()
