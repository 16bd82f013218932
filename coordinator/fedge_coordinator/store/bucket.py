"""Blobs whose files are durable in an S3 bucket. The folder then only holds this machine's copies.

S3 knows nothing of who leads, so no name is ever used twice. What a deposed leader still uploads is an orphan, and
what it still deletes was given up, for good, while it led.
"""

import re
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from blake3 import blake3
from obstore.exceptions import BaseError, NotFoundError
from obstore.store import S3Store

from fedge.blob import Blob
from fedge.files import make_folder, replacing
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import Missing, Outage
from fedge_coordinator.store.postgres import Postgres

# Each request moves one part, so its time-out does not depend on a blob's size.
_PART_BYTES, _PARTS_AT_ONCE, _MAX_PARTS = 5 * 2**20, 4, 9000
_REQUEST = timedelta(seconds=20)
_PROBE = "probe"


class Bucket:
    def __init__(self, name: str, prefix: str, options: Mapping[str, Any]) -> None:
        """`options` hold the keys, so that the client never goes looking for some."""
        self.name = f"the bucket {name}" + (f" at {options['endpoint']}" if "endpoint" in options else "")
        with self._reporting():
            self._store = S3Store(
                name,
                prefix=prefix,
                client_options={
                    "timeout": _REQUEST,
                    # By the time that one connection has timed out, the others that died with it are forgotten.
                    "pool_idle_timeout": _REQUEST / 2,
                    "allow_http": options.get("endpoint", "").startswith("http:"),
                },
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=3)},
                **options,
            )

    def put(self, file: str, blob: Blob) -> None:
        with self._reporting():
            part = max(_PART_BYTES, blob.size // _MAX_PARTS)
            self._store.put(file, blob.source, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def get(self, file: str, size: int, digest: str, target: Path) -> None:
        make_folder(target.parent)
        hasher, step = blake3(), _PART_BYTES * 2
        with replacing(target) as copy:
            for start in range(0, size, step):
                with self._reporting(file):
                    piece = self._store.get_range(file, start=start, end=min(size, start + step))
                hasher.update(memoryview(piece))
                copy.write(memoryview(piece))
            if hasher.hexdigest() != digest:
                raise Missing(f"{file} in {self.name} does not match its hash; restore a backup")

    def files(self) -> set[str]:
        with self._reporting():
            return {each["path"] for page in self._store.list() for each in page} - {_PROBE}

    def delete(self, files: list[str]) -> None:
        with self._reporting():
            self._store.delete(files)

    def check(self) -> None:
        """Do once each thing that will be needed."""
        probe = Blob.of(b"fedge")
        self.put(_PROBE, probe)
        with self._reporting():
            self._store.get_range(_PROBE, start=0, end=probe.size)
            self._store.list_with_delimiter()
        self.delete([_PROBE])

    @contextmanager
    def _reporting(self, wanted: str = "") -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            if wanted and isinstance(error, NotFoundError | FileNotFoundError):
                raise Missing(f"{wanted} is missing from {self.name}; restore a backup") from None
            raise Outage(f"{self.name} is failing: {_cause(str(error))}") from None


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
        if not (path := self.path(row.file)).exists():
            self.bucket.get(row.file, row.size, row.digest, path)
        return path

    def copy_out(self, row: Any, target: Path) -> None:
        try:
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
            self._doomed.extend(listed - {row.file for row in self.files()})
            self._is_swept = True
        # Counted first: a backup that starts after the question cannot see the rows of these.
        if (number := len(self._doomed)) and self.database.may_delete_files():
            self.bucket.delete(list(self._doomed.copy())[:number])
            for _ in range(number):
                self._doomed.popleft()


def _cause(message: str) -> str:
    """The client's errors run to pages, and a server's may quote a key's id."""
    if code := re.search(r"<Code>(\w+)</Code>", message):
        return f"it answered {code[1]}"
    if "No CA certificates" in message:
        return "this machine has no root certificates; install the package ca-certificates"
    for pattern in (r"\b[45]\d\d [A-Z][A-Za-z ]+", "Connection refused", "timed out", "dns error", "certificate: \\w+"):
        if found := re.search(pattern, message):
            return found[0]
    return "timed out" if "Timeout" in message else message.partition("\n")[0].rpartition(" - ")[2][:200]
