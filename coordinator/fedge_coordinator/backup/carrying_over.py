"""What a restore must not undo: who and what code is trusted, and what privacy has been spent."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from fedge.text import listing
from fedge_coordinator.backup import trust_files
from fedge_coordinator.cluster.credentials import Cluster
from fedge_coordinator.installation import local_user
from fedge_coordinator.store import deletions, ledger
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import Database
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.members import Member, MemberStore


@dataclass(frozen=True)
class CarriedOver:
    # None if the database that was replaced could not be read.
    revoked_again: list[str] | None
    still_trusted: list[str]
    # Sentences on the authority, the code policy and the admin's profile.
    notes: list[str]

    def describe(self) -> list[str]:
        if self.revoked_again is not None:
            kept = listing(self.revoked_again, 50) or "there were none"
            return [*self.notes, f"Revocations made after the backup are kept: {kept}."]
        return [
            *self.notes,
            "Revocations made after the backup could not be read. Unused tokens have been revoked. Revoke again any",
            "agent or person revoked since then, even an agent that joined later and is listed only once it connects.",
            "People who first logged in after the backup need new tokens.",
            f"Trusted now: {', '.join(self.still_trusted)}",
        ]


@dataclass(frozen=True)
class _Replaced:
    """What the database that is replaced says of trust."""

    members: list[Member]
    # The uses left of each token that can be used.
    tokens: dict[str, int]
    last_action: float


def carry_over(state_dir: Path, current: Database | None, restored: BlobStore, cluster: Cluster | None) -> CarriedOver:
    """From `state_dir` and its database, if that opens, into the unpacked backup, whose folder `restored` is in.

    `cluster` is the one that `current` belongs to.
    """
    members, staged = MemberStore(restored.database), restored.folder.parent
    made, replaced = members.audit(1)[0].time, _read_replaced(current, members)
    is_later = replaced is not None and replaced.last_action >= made
    _revoke_doubtful_tokens(replaced, members)
    revoked_again = _keep_members(replaced.members, members) if replaced else None
    _keep_privacy_spent(current if is_later else None, restored)
    if current and replaced:
        with suppress(DBAPIError):
            deletions.carry_over(current, restored.database)
    notes = []
    with trust_files.newest_files(state_dir, current, cluster, staged) as folder:
        if replaced or trust_files.is_same_fleet(folder, state_dir, staged, members):
            notes += trust_files.keep_authority(folder, staged)
            notes += trust_files.keep_code_policy(folder, staged) if is_later or not replaced else []
            trust_files.keep_admin_profile(state_dir, staged, members)
    notes += trust_files.check_admin_profile(staged, members)
    return CarriedOver(revoked_again, [member.name for member in members.all() if not member.revoked], notes)


def _read_replaced(current: Database | None, restored: MemberStore) -> _Replaced | None:
    if not current:
        return None
    store = MemberStore(current)
    with suppress(DBAPIError):
        # A coordinator set up anew knows nothing of what happened after the backup.
        if {each.id for each in store.all()} & {each.id for each in restored.all()}:
            tokens = {token.id: token.uses_left for token in store.usable_tokens()}
            return _Replaced(store.all(), tokens, store.audit(1)[0].time)
    return None


def _revoke_doubtful_tokens(replaced: _Replaced | None, members: MemberStore) -> None:
    """No token from before can be trusted unspent, unless it is known to be."""
    for token in members.usable_tokens():
        if not replaced or replaced.tokens.get(token.id) != token.uses_left:
            members.revoke_token(token.id, local_user())


def _keep_members(later: list[Member], members: MemberStore) -> list[str]:
    """With their revocations, deletions and newest certificates. Returns the names of those revoked since."""
    before = {member.id: member for member in members.all()}
    merged = before | {each.id: _merged(before[each.id], each) for each in later if each.id in before}
    taken = {member.name for member in merged.values() if not member.revoked}
    merged |= {each.id: each for each in later if each.id not in before and (each.revoked or each.name not in taken)}
    changed = [member for member in merged.values() if member != before.get(member.id)]
    members.put(changed)
    revoked = [each for each in changed if each.revoked and not (each.id in before and before[each.id].revoked)]
    for member in revoked:
        members.note(local_user(), "agent delete" if member.deleted else "revoke", member.name, "kept by a restore")
    return [member.name for member in revoked]


def _merged(old: Member, new: Member) -> Member:
    """`new` may be the older of the two, where a backup is put over a stale machine."""
    kept = max(new, old, key=lambda each: (bool(each.deleted), each.oldest_generation, bool(each.key_in_use)))
    return replace(kept, revoked=new.revoked or old.revoked)


def _keep_privacy_spent(later: Database | None, restored: BlobStore) -> None:
    """Where it is unknown how far a job got after the backup, it is charged as if it had run to its end."""
    with suppress(DBAPIError):
        if later:
            return ledger.carry_over(later, restored.database)
    jobs = JobStore(restored)
    for job in (job for job in jobs.all() if job.state not in ("completed", "aborted")):
        if not ledger.assume_released(restored.database, job.id, json.loads(job.settings)["rounds"]):
            jobs.set_state(job.id, "aborted", "it may have spent its privacy budget after the backup that was restored")
    return None
