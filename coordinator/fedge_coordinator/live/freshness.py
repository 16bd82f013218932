"""When the files that a running job goes on using are due to be hashed again."""

import time
from collections.abc import Iterable
from pathlib import Path

from fedge.blob import Blob
from fedge.files import version_of

# A disk that rots leaves a file's times as they were.
_TRUSTED_SECONDS = 10.0


class Freshness:
    """Made when `blobs` are known to be sound, so that quick rounds need not hash what they have just written."""

    def __init__(self, blobs: Iterable[Blob]) -> None:
        self._paths = [blob.source for blob in blobs if isinstance(blob.source, Path)]
        self._versions, self._since = list(map(version_of, self._paths)), time.monotonic()

    def has_lapsed(self) -> bool:
        is_old = time.monotonic() - self._since > _TRUSTED_SECONDS
        return bool(self._paths) and (is_old or self._versions != list(map(version_of, self._paths)))
