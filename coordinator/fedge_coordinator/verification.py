"""Everything that a coordinator stores, checked. `verify`, `backup` and `restore` all go by this."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from fedge.errors import FedgeError
from fedge.settings import schema
from fedge_coordinator import config
from fedge_coordinator.model_versions import Version, successors
from fedge_coordinator.store import damage
from fedge_coordinator.store.blobs import BlobStore, Damaged, Key
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.store.registry import RegistryStore, explain_version, owner_of
from fedge_coordinator.store.tables import blobs
from fedge_coordinator.trust import authority

_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError)


@dataclass(frozen=True)
class Finding:
    problem: str
    advice: str
    # For an old round or version: takes it out of a copy of the store, which is then whole without it.
    leave_out: Callable[[BlobStore], None] | None = None

    def __str__(self) -> str:
        return f"{self.problem}. {self.advice}"


def verify(store: BlobStore, state_dir: Path, known: Iterable[Damaged] = ()) -> list[Finding]:
    """The coordinator may be running. The blobs that are `known` to be damaged are not read again."""
    findings = list(_flaws_of_files(state_dir))
    try:
        flaws = store.database.flaws() or _flaws_of_rows(store)
    except DBAPIError as error:
        flaws = [str(error.orig).splitlines()[0]]
    if flaws:
        return [*findings, *(Finding(f"the database is damaged: {flaw}", "Restore a backup") for flaw in flaws)]
    already = {each.key: each for each in known}
    found = list(filter(None, (already.get(key) or store.damage_of(key) for key in store.keys())))  # noqa: SIM118
    versions = RegistryStore(store).versions()
    # One finding for each round or version, and one for what the job itself needs.
    distinct = {(each.key[:2], damage.is_of_an_old_round(store, each.key)): each for each in reversed(found)}
    return findings + [_finding(store, each, versions) for each in reversed(distinct.values())]


def _flaws_of_files(state_dir: Path) -> Iterator[Finding]:
    try:
        schema.load(config.Config, state_dir / config.FILE_NAME)
    except (FedgeError, FileNotFoundError) as error:
        yield Finding(f"the settings cannot be used: {error}", f"Mend {config.FILE_NAME}")
    if not authority.Authority.load_if_sound(state_dir):
        yield Finding(f"{authority.FILE_NAME} is missing or damaged", "Restore a backup")


def _flaws_of_rows(store: BlobStore) -> list[str]:
    """Rows have no hashes, so all that can be asked is that they can be read."""
    jobs, registry, members = JobStore(store), RegistryStore(store), MemberStore(store.database)
    readers: dict[str, Callable[[], object]] = {
        "the members": lambda: [json.loads(member.about) for member in members.all()],
        "the audit log": lambda: members.audit(1)[0],
        "the promoted models": lambda: (registry.versions(), registry.holdings()),
    }
    for stored in jobs.all():
        readers[f"job {stored.id}"] = partial(_read_job, jobs, stored.id, stored.settings)
    return [f"{what} cannot be read" for what, read in readers.items() if not _succeeds(read)]


def _read_job(jobs: JobStore, job_id: str, settings: str) -> None:
    json.loads(settings)
    last, _ = jobs.progress(job_id) or (0, {})
    for _record in jobs.each_record(job_id, -1, last):
        pass


def _succeeds(read: Callable[[], object]) -> bool:
    try:
        read()
    except _UNREADABLE:
        return False
    return True


def _finding(store: BlobStore, found: Damaged, versions: list[Version]) -> Finding:
    key = found.key
    of_its_model = [version for version in versions if owner_of(version.name) == key.owner]
    for version in (version for version in of_its_model if version.number == key.version):
        is_old = bool(successors(of_its_model, version))
        return Finding(*explain_version(version, found), partial(_retire, version) if is_old else None)
    is_old = damage.is_of_an_old_round(store, key)
    return Finding(*damage.explain_job(store, found), partial(_drop_round, key) if is_old else None)


def _retire(version: Version, copy: BlobStore) -> None:
    RegistryStore(copy).change([replace(version, state="retired", reason="its files were damaged")], None)


def _drop_round(key: Key, copy: BlobStore) -> None:
    of_the_round = (blobs.c.version == key.version) & blobs.c.name.not_in(damage.OF_THE_WHOLE_JOB)
    with copy.database.transaction() as connection:
        dropped = copy.remove(connection, key.owner, of_the_round)
    copy.discard(dropped)
