"""A cluster's store as the place that a backup is restored to."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tomli_w
from sqlalchemy import update

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.files import write_durably
from fedge.settings import schema
from fedge_coordinator import config
from fedge_coordinator.cluster import credentials, sharing
from fedge_coordinator.store import tables
from fedge_coordinator.store.blobs import BlobStore, Key, plain_name
from fedge_coordinator.store.copying import replace_rows
from fedge_coordinator.store.snapshot import snapshot

if TYPE_CHECKING:
    from fedge_coordinator.store.bucket_blobs import BucketBlobs


@dataclass(frozen=True)
class Destination:
    cluster: credentials.Cluster
    blobs: "BucketBlobs"
    is_set_up: bool

    @classmethod
    @contextmanager
    def claimed(cls, cluster: credentials.Cluster, staged: Path) -> Iterator["Destination"]:
        """A restore takes the lead, so that no coordinator can."""
        blobs = cluster.connect(staged)
        with closing(blobs.database) as database:
            is_set_up = sharing.Sharing(database, cluster.key).is_set_up()
            database.depose_if_silent()
            if not database.try_to_lead():
                raise FedgeError(f"a coordinator is running on {database.name}; stop them all, standbys first")
            blobs.check()
            database.upgrade()
            yield cls(cluster, blobs, is_set_up)

    def take(self, restored: BlobStore, state_dir: Path, set_aside: Path) -> None:
        """The files go first, and then one transaction replaces every row. Until that commits, nothing has changed."""
        staged, database = restored.folder.parent, self.blobs.database
        if self.is_set_up:
            shutil.rmtree(set_aside, ignore_errors=True)
            # Lost files may be the very reason for this restore.
            snapshot(self.blobs, set_aside)
        _keep_addresses(state_dir, staged)
        with restored.database.transaction() as source:
            for row in restored.files():
                blob = Blob(row.digest, row.size, restored.path(row.file))
                file = self.blobs.keep(blob, plain_name(row.owner, row.version, row.name))
                source.execute(update(tables.blobs).where(Key.of(row).matches()).values(file=file))
            # Saved first, or a crash could leave the database sealed with a key that nobody has.
            self.cluster.save(state_dir)
            (state_dir / sharing.AGREED_FILE).unlink(missing_ok=True)
            with database.in_bulk(), database.transaction() as target:
                replace_rows(source, target)
                sharing.Sharing(database, self.cluster.key).publish(target, staged)
        if self.is_set_up:
            # They have been set aside, and a leader would keep those that are newer than its database.
            self.blobs.bucket.delete(sorted(self.blobs.bucket.files() - {row.file for row in self.blobs.files()}))


def _keep_addresses(state_dir: Path, staged: Path) -> None:
    """The backup may be another machine's, or from before there was a standby."""
    values = config.read_values(staged)
    if credentials.load(state_dir) and (state_dir / config.FILE_NAME).exists():
        kept = (*sharing.OWN_KEYS, "coordinators")
        values = {key: value for key, value in values.items() if key not in kept}
        values |= {key: value for key, value in config.read_values(state_dir).items() if key in kept}
    values["coordinators"] = schema.validate(config.Config, values, config.FILE_NAME).addresses
    write_durably(staged / config.FILE_NAME, tomli_w.dumps(values).encode())
