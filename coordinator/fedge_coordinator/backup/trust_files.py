"""The authority, the code policy and the admin's profile, from the state that a restore replaces into the backup."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tomli_w
from sqlalchemy.exc import DBAPIError

from fedge.errors import FedgeError
from fedge.files import write_durably
from fedge.link import keys
from fedge.link.identity import Identity, Subject
from fedge.settings import schema
from fedge.worker import policy
from fedge_coordinator import config
from fedge_coordinator.cluster import sharing
from fedge_coordinator.cluster.credentials import Cluster
from fedge_coordinator.installation import ADMIN_PROFILE, local_user
from fedge_coordinator.store.database import Database
from fedge_coordinator.store.members import Member, MemberStore
from fedge_coordinator.trust import authority
from fedge_coordinator.trust.authority import Authority

_UNREADABLE = (FedgeError, OSError, ValueError)
_POLICY_KEYS = tuple(policy.CodePolicy.model_fields)


@contextmanager
def newest_files(state_dir: Path, current: Database | None, cluster: Cluster | None, staged: Path) -> Iterator[Path]:
    """A folder with them. In a cluster, this machine's may be behind the common copy, or it may have none."""
    with tempfile.TemporaryDirectory(dir=staged) as name:
        newest = state_dir
        with suppress(DBAPIError, *_UNREADABLE):
            if cluster and current:
                _copy_own_files(state_dir, staged, Path(name))
                sharing.Sharing(current, cluster.key).synchronise(Path(name))
                newest = Path(name)
        yield newest


def is_same_fleet(folder: Path, state_dir: Path, staged: Path, members: MemberStore) -> bool:
    """Whether the files are of the backup's installation, and not of one set up anew."""
    if not (present := Authority.load_if_sound(folder)):
        return False
    restored = Authority.load(staged)
    if present.fleet == restored.fleet or present.root_digests.keys() & restored.root_digests.keys():
        return True
    # A root that version 0.1.0 rotated does not name the one before it.
    with suppress(*_UNREADABLE):
        return members.get(Identity.load(state_dir / ADMIN_PROFILE).subject.id) is not None
    return False


def keep_authority(folder: Path, staged: Path) -> list[str]:
    if not (present := Authority.load_if_sound(folder)):
        return ["The certificate authority could not be read, so it is the backup's. Any later rotation is undone."]
    restored = Authority.load(staged)
    if present == restored or present.progress < restored.progress:
        return []
    present.save(staged)
    return ["The certificate authority is kept as it was, since its root was rotated after the backup."]


def keep_code_policy(folder: Path, staged: Path) -> list[str]:
    notes = []
    if values := _settings_in(folder):
        restored = config.read_values(staged)
        kept = {key: value for key, value in restored.items() if key not in _POLICY_KEYS}
        kept |= {key: value for key, value in values.items() if key in _POLICY_KEYS}
        if kept != restored:
            write_durably(staged / config.FILE_NAME, tomli_w.dumps(kept).encode())
            notes.append(f"The code policy in {config.FILE_NAME} is kept as it was, since it changed after the backup.")
    else:
        notes.append(f"{config.FILE_NAME} could not be read, so the code policy is the backup's. Check it.")
    present, before = set(policy.approved(folder)), set(policy.approved(staged))
    if present != before and (values or (folder / policy.APPROVED_FOLDER).exists()):
        for digest in present - before:
            policy.approve(staged, digest)
        for digest in before - present:
            policy.withdraw_approval(staged, digest)
        notes.append(f"Later approvals are kept: {len(present - before)} given, {len(before - present)} withdrawn.")
    return notes


def keep_admin_profile(state_dir: Path, staged: Path, members: MemberStore) -> None:
    """It may have renewed since, which has superseded the backup's. Whoever holds it could read the authority's key."""
    issuer = Authority.load(staged)
    with suppress(*_UNREADABLE):
        subject = _subject_in(state_dir, issuer)
        member = members.get(subject.id) or members.add(
            Member(subject.id, subject.name, subject.role, subject.issued), local_user(), "restore"
        )
        # One that has not been used must not supersede the copy that it was renewed from.
        if subject.generation > member.oldest_generation + 1:
            members.take_into_use(subject, issuer.root_digests[subject.root])
        if not (member.revoked or member.has_superseded(subject)):
            write_durably(staged / ADMIN_PROFILE, (state_dir / ADMIN_PROFILE).read_bytes())


def check_admin_profile(staged: Path, members: MemberStore) -> list[str]:
    with suppress(*_UNREADABLE):
        subject = _subject_in(staged, Authority.load(staged))
        if (member := members.get(subject.id)) and not (member.revoked or member.has_superseded(subject)):
            return []
    return [f"There is no {ADMIN_PROFILE} that still works. If you need one: fedge-coordinator recover-admin"]


def _subject_in(folder: Path, issuer: Authority) -> Subject:
    certificate = Identity.load(folder / ADMIN_PROFILE).certificate
    if not issuer.issued(keys.load_certificate(certificate)):
        raise FedgeError(f"{ADMIN_PROFILE} is of another root")
    return keys.subject_of(certificate)


def _settings_in(folder: Path) -> dict[str, object]:
    with suppress(*_UNREADABLE):
        schema.load(config.Config, folder / config.FILE_NAME)
        return config.read_values(folder)
    return {}


def _copy_own_files(state_dir: Path, staged: Path, folder: Path) -> None:
    """With what it last agreed on, so that a change that it has not passed on yet counts as the newest."""
    if not (
        _settings_in(state_dir) and Authority.load_if_sound(state_dir) and (state_dir / sharing.AGREED_FILE).exists()
    ):
        shutil.copy(staged / config.FILE_NAME, folder)
        return
    for name in (config.FILE_NAME, authority.FILE_NAME, sharing.AGREED_FILE):
        shutil.copy(state_dir / name, folder)
    for digest in policy.approved(state_dir):
        policy.approve(folder, digest)
