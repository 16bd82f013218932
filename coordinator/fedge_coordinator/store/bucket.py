"""An S3 bucket, with errors in the user's terms."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from blake3 import blake3
from obstore.exceptions import BaseError, NotFoundError
from obstore.store import S3Store

from fedge.blob import Blob
from fedge.files import make_folder, replacing
from fedge_coordinator.store.database import Missing, Outage

if TYPE_CHECKING:
    from obstore.store import ClientConfig

# Each request moves one part, so its time-out does not depend on a blob's size.
_PART_BYTES, _PARTS_AT_ONCE, _MAX_PARTS = 5 * 2**20, 4, 9000
_REQUEST = timedelta(seconds=20)
_PROBE = "probe"


class Bucket:
    def __init__(self, name: str, prefix: str, options: Mapping[str, Any], proxy: str = "") -> None:
        """`options` hold the keys, so that the client never goes looking for some."""
        self.name = f"the bucket {name}" + (f" at {options['endpoint']}" if "endpoint" in options else "")
        client: ClientConfig = {
            "timeout": _REQUEST,
            # By the time that one connection has timed out, the others that died with it are forgotten.
            "pool_idle_timeout": _REQUEST / 2,
            "allow_http": options.get("endpoint", "").startswith("http:"),
        }
        if proxy:
            client["proxy_url"] = proxy
            self.name += f" (through the proxy {urlsplit(proxy).hostname})"
        with self._reporting():
            self._store = S3Store(
                name,
                prefix=prefix,
                client_options=client,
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
                raise Missing(f"{file} in {self.name} does not match its hash")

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
                raise Missing(f"{wanted} is missing from {self.name}") from None
            raise Outage(f"{self.name} is failing: {_cause(str(error))}") from None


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
