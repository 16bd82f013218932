"""Models' versions with their files, and what each device last said that it holds."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from fedge.blob import Blob
from fedge.text import count
from fedge_coordinator.model_versions import Contents, Holding, RolloutPolicy, TrialReport, Version
from fedge_coordinator.store import deletions
from fedge_coordinator.store.blobs import BlobStore, Damaged
from fedge_coordinator.store.database import write_audit
from fedge_coordinator.store.tables import blobs, holdings, versions

# Who did what, and the detail.
Entry = tuple[str, str, str]


class RegistryStore:
    def __init__(self, blobs: BlobStore) -> None:
        self._database, self._blobs = blobs.database, blobs

    def versions(self) -> list[Version]:
        return list(map(_version, self._database.rows(select(versions).order_by(versions.c.number))))

    def file(self, version: Version, name: str) -> Blob | None:
        try:
            return self._blobs.get(owner_of(version.name), version.number, [name]).get(name)
        except Damaged as damage:
            raise Damaged(damage.key, ". ".join(explain_version(version, damage))) from None

    def is_sound(self, version: Version) -> bool:
        with suppress(Damaged):
            return self._blobs.get(owner_of(version.name), version.number).keys() == version.contents.files.keys()
        return False

    def is_known_damaged(self, version: Version) -> bool:
        return any(key[:2] == (owner_of(version.name), version.number) for key in list(self._blobs.damaged))

    def deleted_ids(self) -> set[str]:
        return deletions.all_ids(self._database)

    def delete(self, of_one_model: Sequence[Version], who: str) -> None:
        name = of_one_model[0].name

        def delete_rows(connection: Connection) -> None:
            connection.execute(delete(versions).where(versions.c.name == name))
            deletions.record(connection, [version.id for version in of_one_model])
            write_audit(connection, who, "model delete", name, count(len(of_one_model), "version"))

        self._blobs.delete([owner_of(name)], delete_rows)

    def add(self, version: Version, files: Mapping[str, Blob], retired: Sequence[Version], entry: Entry) -> None:
        saved = self._blobs.save(owner_of(version.name), version.number, files)
        with self._database.transaction() as connection:
            connection.execute(insert(versions), _row(version))
            saved.add_to(connection)
            dropped = self._change(connection, retired)
            _audit(connection, version, entry)
        self._blobs.discard(dropped)

    def change(self, changed: Sequence[Version], entry: Entry | None) -> None:
        """A version that can never run again loses its files."""
        with self._database.transaction() as connection:
            dropped = self._change(connection, changed)
            if entry:
                _audit(connection, changed[0], entry)
        self._blobs.discard(dropped)

    def holdings(self) -> dict[str, dict[str, Holding]]:
        """By member, and then by model."""
        return {
            row.member: {name: _holding(held) for name, held in json.loads(row.models).items()}
            for row in self._database.rows(select(holdings))
        }

    def save_holdings(self, by_member: Mapping[str, Mapping[str, Holding]]) -> None:
        rows = [{"member": key, "models": json.dumps(dict(held), default=asdict)} for key, held in by_member.items()]
        with self._database.transaction() as connection:
            theirs = delete(holdings).where(holdings.c.member == bindparam("key"))
            connection.execute(theirs, [{"key": key} for key in by_member])
            connection.execute(insert(holdings), rows)

    def _change(self, connection: Connection, changed: Sequence[Version]) -> list[str | None]:
        dropped: list[str | None] = []
        for version in changed:
            connection.execute(update(versions).where(versions.c.id == version.id).values(_row(version)))
            if not version.has_files:
                dropped += self._blobs.remove(connection, owner_of(version.name), blobs.c.version == version.number)
        return dropped


def owner_of(model: str) -> str:
    return f"model-{model}"


def explain_version(version: Version, damage: Damaged) -> tuple[str, str]:
    """The problem, and advice."""
    promote = f"fedge model promote {version.contents.job} --round {version.contents.round} --name {version.name}"
    return (
        f"version {version.number} of the model {version.name} is damaged: {damage}",
        f"While its job exists, `{promote}` makes it again. Else roll back, restore a backup, or delete the model",
    )


def _audit(connection: Connection, version: Version, entry: Entry) -> None:
    who, action, detail = entry
    write_audit(connection, who, action, version.name, detail)


def _row(version: Version) -> dict[str, Any]:
    values = dict(vars(version))
    values["terms"] = values.pop("policy").model_dump_json()
    return values | {"contents": version.contents.model_dump_json(), "canaries": json.dumps(sorted(version.canaries))}


def _version(row: Any) -> Version:
    values = row._asdict()
    values["policy"] = RolloutPolicy(**json.loads(values.pop("terms")))
    parts = {"contents": Contents(**json.loads(row.contents)), "canaries": frozenset(json.loads(row.canaries))}
    return Version(**values | parts)


def _holding(held: Mapping[str, Any]) -> Holding:
    return Holding(held["running"], {key: TrialReport(**trial) for key, trial in held["trials"].items()})
