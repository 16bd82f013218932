"""Models' versions with their files, and what each device last said that it holds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from fedge.blob import Blob
from fedge_coordinator.model_versions import Contents, Holding, RolloutPolicy, TrialReport, Version
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import write_audit
from fedge_coordinator.store.tables import holdings, versions

# Who did what, and the detail.
Entry = tuple[str, str, str]


class RegistryStore:
    def __init__(self, blobs: BlobStore) -> None:
        self._database, self._blobs = blobs.database, blobs

    def versions(self) -> list[Version]:
        return list(map(_version, self._database.rows(select(versions).order_by(versions.c.number))))

    def file(self, version: Version, name: str) -> Blob | None:
        return self._blobs.get(_owner(version), version.number, [name]).get(name)

    def add(self, version: Version, files: Mapping[str, Blob], retired: Sequence[Version], entry: Entry) -> None:
        saved = self._blobs.save(_owner(version), version.number, files)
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
                dropped += self._blobs.remove(connection, _owner(version), version.number)
        return dropped


def _owner(version: Version) -> str:
    return f"model-{version.name}"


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
