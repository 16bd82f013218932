"""What a restore must not undo: who is trusted, and what privacy has been spent."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from fedge.text import listing
from fedge_coordinator.installation import local_user
from fedge_coordinator.store import ledger
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import Database
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.members import MemberStore


@dataclass(frozen=True)
class CarriedOver:
    # None if the state that was replaced could not be read.
    revoked_again: list[str] | None
    still_trusted: list[str]

    def describe(self) -> list[str]:
        if self.revoked_again is not None:
            kept = listing(self.revoked_again, 50) or "there were none"
            return [f"Revocations made after the backup are kept: {kept}."]
        return [
            "Revocations made after the backup could not be read. Unused tokens have been revoked. Revoke again any",
            "agent or person revoked since then, even one that joined later and is listed only once it connects.",
            f"Trusted now: {', '.join(self.still_trusted)}",
        ]


def carry_over(state_dir: Path, current: Database | None, restored: BlobStore) -> CarriedOver:
    """From `state_dir` and its database, if that opens, into the unpacked backup, whose folder `restored` is in."""
    members = MemberStore(restored.database)
    made = members.audit(1)[0].time
    revoked_again = _keep_revocations(current, restored.database)
    is_later = current and revoked_again is not None and MemberStore(current).audit(1)[0].time >= made
    _keep_privacy_spent(current if is_later else None, restored)
    return CarriedOver(revoked_again, [member.name for member in members.all() if not member.revoked])


def _keep_revocations(current: Database | None, restored: Database) -> list[str] | None:
    """Keep what was revoked since the backup. Where that is unknown, no token from before can be trusted unspent."""
    members, later, usable, revoked_again = MemberStore(restored), None, {}, []
    with suppress(DBAPIError):
        # A coordinator set up anew knows nothing of what happened after the backup.
        if current and {each.id for each in MemberStore(current).all()} & {each.id for each in members.all()}:
            store = MemberStore(current)
            later, usable = store.all(), {token.id: token.uses_left for token in store.usable_tokens()}
    for token in members.usable_tokens():
        if usable.get(token.id) != token.uses_left:
            members.revoke_token(token.id, local_user())
    for member in later or ():
        known = members.get(member.id)
        if member.revoked and not (known and known.revoked):
            members.revoke(known or members.add(member, local_user(), "restore"), local_user())
            revoked_again.append(member.name)
    return None if later is None else revoked_again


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
