"""What the coordinator's owner does to its state folder. All of it is safe while the coordinator runs."""

import itertools
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import tomli_w

from fedge.daemon.state import check_state_dir, prepare_state_dir
from fedge.errors import BadInput, FedgeError
from fedge.files import write_durably
from fedge.settings import schema
from fedge.text import listing
from fedge.worker import policy
from fedge_coordinator import config
from fedge_coordinator.cluster import credentials, sharing
from fedge_coordinator.cluster.credentials import Cluster
from fedge_coordinator.store import embedded, sqlite
from fedge_coordinator.store.blobs import FOLDER_NAME, BlobStore
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.trust import authority
from fedge_coordinator.trust.registrar import Registrar

ADMIN_PROFILE = "admin.toml"


def initialise(state_dir: Path, values: dict[str, object], cluster: Cluster | None = None, joins: bool = False) -> bool:
    """Whether anything was made. Each step is skipped if done, so a second run finishes a first and harms nothing."""
    schema.validate(config.Config, values, "init")
    if cluster and (state_dir / sqlite.FILE_NAME).exists():
        raise BadInput(
            f"{state_dir} has an installation in the embedded store. To move it, make a backup and give these "
            "options to `fedge-coordinator restore`"
        )
    present = credentials.load(state_dir)
    if not (present and _has_profile(state_dir)) and (cluster := cluster or present):
        _enter_cluster(state_dir, values, cluster, must_exist=joins)
        return True
    prepare_state_dir(state_dir, "coordinator")
    if not (state_dir / authority.FILE_NAME).exists() and not present:
        _check_nothing_is_here(state_dir)
        _write_config(state_dir, values)
        sqlite.Sqlite(state_dir / sqlite.FILE_NAME, is_new=True).close()
        # Made last, so that an authority with no database beside it always means a loss.
        authority.Authority.create().save(state_dir)
    with open_registrar(state_dir) as registrar:
        is_new = not registrar.store.audit(1) or (len(registrar.store.all()) == 1 and not _has_profile(state_dir))
        if is_new:
            _make_profile(state_dir, registrar)
        return is_new


def add_hosts(state_dir: Path, hosts: list[str]) -> list[str]:
    with open_registrar(state_dir) as registrar:
        values = config.read_values(state_dir)
        checked = schema.validate(config.Config, {**values, "hosts": [*values["hosts"], *hosts]}, "add-host")
        values["hosts"] = list(dict.fromkeys(checked.hosts))
        _write_config(state_dir, values | ({"coordinators": checked.addresses} if checked.coordinators else {}))
        registrar.store.note(local_user(), "add host", ", ".join(hosts))
        return checked.names


def approve(state_dir: Path, digest: str) -> None:
    with open_registrar(state_dir):
        policy.approve(state_dir, digest)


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
    """The blobs, and with them their database. In a cluster, the folder is up to date, and its changes are shared."""
    check_state_dir(state_dir, "coordinator")
    if not (cluster := credentials.load(state_dir)):
        with embedded.open_embedded(state_dir) as blobs:
            yield blobs
        return
    blobs = cluster.connect(state_dir)
    with closing(blobs.database):
        (common := sharing.Sharing(blobs.database, cluster.key)).synchronise(state_dir)
        blobs.database.upgrade()
        yield blobs
        common.synchronise(state_dir)


def local_user() -> str:
    """For the audit log. The colon keeps it apart from any member's name."""
    return f"local:{os.environ.get('SUDO_USER') or os.environ.get('USER') or os.getuid()}"


def _check_nothing_is_here(state_dir: Path) -> None:
    """A new authority would shut out every device of the installation that has lost its own."""
    signs = [state_dir / ADMIN_PROFILE, state_dir / embedded.MARK_FILE, *state_dir.glob(f"{FOLDER_NAME}/*")]
    is_used = any(path.exists() for path in signs)
    with suppress(sqlite.NoDatabase), closing(sqlite.Sqlite(state_dir / sqlite.FILE_NAME)) as database:
        is_used |= bool(MemberStore(database).all())
    if is_used:
        raise FedgeError(
            f"{state_dir} holds an installation that has lost its {authority.FILE_NAME}. Nothing has been changed. "
            "Run `fedge-coordinator restore BACKUP`, or give a new installation an empty folder"
        )


def _enter_cluster(state_dir: Path, values: dict[str, object], cluster: Cluster, must_exist: bool) -> None:
    """As its first coordinator, or as one more. The folder is not touched until both services have answered."""
    blobs = cluster.connect(state_dir)
    with closing(blobs.database) as database:
        common = sharing.Sharing(database, cluster.key)
        is_first = not common.is_set_up()
        blobs.check()
        if is_first and (must_exist or blobs.bucket.files() or _has_profile(state_dir)):
            raise FedgeError(
                f"{database.name} is empty, but this cluster has been set up before. Nothing has been changed. "
                "Check the database's name, or run `fedge-coordinator restore BACKUP` with the same options"
            )
        database.upgrade()
        prepare_state_dir(state_dir, "coordinator")
        cluster.save(state_dir)
        # So that the cluster's settings replace these defaults, and not the other way round.
        (state_dir / sharing.AGREED_FILE).unlink(missing_ok=True)
        _write_config(state_dir, values)
        if is_first:
            authority.Authority.create().save(state_dir)
            with database.transaction() as connection:
                # Another `init` may have come first.
                if not common.is_set_up():
                    common.publish(connection, state_dir)
        common.synchronise(state_dir)
        addresses = schema.load(config.Config, state_dir / config.FILE_NAME).addresses
        _write_config(state_dir, config.read_values(state_dir) | {"coordinators": addresses})
        common.synchronise(state_dir)
        registrar = Registrar(state_dir, MemberStore(database))
        registrar.store.note(local_user(), "add coordinator", ", ".join(registrar.config.hosts))
        _make_profile(state_dir, registrar)


def _make_profile(state_dir: Path, registrar: Registrar) -> None:
    """Copies of one profile could not all renew, so in a cluster each machine has an admin of its own."""
    taken = {member.name for member in registrar.store.all()} if registrar.config.coordinators else set()
    names = (f"admin-{number}" if number > 1 else "admin" for number in itertools.count(1))
    registrar.make_admin(next(name for name in names if name not in taken), local_user()).save(
        state_dir / ADMIN_PROFILE
    )


def _write_config(state_dir: Path, values: dict[str, object]) -> None:
    schema.validate(config.Config, values, config.FILE_NAME)
    write_durably(state_dir / config.FILE_NAME, tomli_w.dumps(values).encode())


def _has_profile(state_dir: Path) -> bool:
    return (state_dir / ADMIN_PROFILE).exists()
