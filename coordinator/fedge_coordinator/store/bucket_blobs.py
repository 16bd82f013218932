"""Blobs whose files are durable in an S3 bucket. The folder then only holds this machine's copies.

S3 knows nothing of who leads, so no name is ever used twice. What a deposed leader still uploads is an orphan, and
what it still deletes was given up, for good, while it led.
"""

import secrets
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedge.blob import Blob
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.bucket import Bucket
from fedge_coordinator.store.database import Missing
from fedge_coordinator.store.postgres import Postgres
from fedge_coordinator.store.working_folder import working_folder


class BucketBlobs(BlobStore):
    """One is made for each session with the database."""

    database: Postgres

    def __init__(self, database: Postgres, state_dir: Path, bucket: Bucket) -> None:
        super().__init__(database, state_dir)
        self.bucket = bucket
        self._mark = f".{secrets.token_hex(6)}-"
        self._doomed: deque[str] = deque()
        self._is_swept = False

    def keep(self, blob: Blob, file: str) -> str:
        file += self._mark + secrets.token_hex(4)
        self.bucket.put(file, blob)
        return super().keep(blob, file)

    def fetch(self, row: Any) -> Path:
        try:
            return super().fetch(row)
        except Missing:
            self.bucket.get(row.file, row.size, row.digest, path := self.path(row.file))
            return path

    def check_durable(self, row: Any) -> None:
        with working_folder(self.folder.parent) as folder:
            self.bucket.get(row.file, row.size, row.digest, folder / "copy")

    def copy_out(self, row: Any, target: Path) -> None:
        try:
            super().fetch(row)
            super().copy_out(row, target)
        except Missing:
            self.bucket.get(row.file, row.size, row.digest, target)

    def discard(self, files: Iterable[str | None]) -> None:
        """Those in the bucket go at the next `tidy`, so that no round waits for that."""
        doomed = list(filter(None, files))
        super().discard(doomed)
        self._doomed.extend(doomed)

    def check(self) -> None:
        self.bucket.check()

    def tidy(self) -> None:
        """For the leader, now and then. The first time, it also finds what earlier leaders left behind."""
        if not self._is_swept:
            # Listed first: the query then proves that no later leader has put any of these there.
            listed = {file for file in self.bucket.files() if self._mark not in file}
            self._doomed.extend(self.orphans_among(listed))
            self._is_swept = True
        # Counted first: a backup that starts after the question cannot see the rows of these.
        if (number := len(self._doomed)) and not self.holds.is_held() and self.database.may_delete_files():
            self.bucket.delete(list(self._doomed.copy())[:number])
            for _ in range(number):
                self._doomed.popleft()
