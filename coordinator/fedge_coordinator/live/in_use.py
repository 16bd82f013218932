"""The stored blobs that a running job goes on using. They are hashed again once they may have changed."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.files import version_of
from fedge_coordinator.store.jobs import JobStore

OF_EVERY_ROUND = ("bundle", "schema")
# A disk that rots leaves a file's times as they were.
_TRUSTED_SECONDS = 10.0


class InUse:
    def __init__(self, store: JobStore, job_id: str) -> None:
        self.blobs: dict[str, Blob] = {}
        # A check that an exchange began may outlast it, and must not run beside the next commit.
        self.lock = threading.RLock()
        self._store, self._job_id, self._round = store, job_id, 0
        self._versions: dict[Path, object] = {}
        self._since = 0.0
        self._checking: asyncio.Future[None] | None = None

    def go_on_from(self, number: int, sound: Mapping[str, Blob]) -> None:
        """They have just been hashed or written, so quick rounds need not hash them again."""
        lasting = {name: blob for name, blob in self.blobs.items() if name in OF_EVERY_ROUND}
        self._round, self.blobs, self._since = number, {**lasting, **sound}, time.monotonic()
        sources = (blob.source for blob in self.blobs.values())
        self._versions = {path: version_of(path) for path in sources if isinstance(path, Path)}

    def check(self) -> None:
        """Raises Damaged."""
        with self.lock:
            if self._may_have_changed():
                self._store.blobs(self._job_id, 0, OF_EVERY_ROUND)
                self.go_on_from(self._round, self._store.blobs(self._job_id, self._round))

    def check_in_background(self, on_error: Callable[[Exception], None]) -> asyncio.Future[None]:
        """All who ask at once share one check."""
        if not self._checking or self._checking.done():
            self._checking = asyncio.ensure_future(self._check_and_report(on_error))
        return asyncio.shield(self._checking)

    async def _check_and_report(self, on_error: Callable[[Exception], None]) -> None:
        try:
            if self._may_have_changed():
                await in_thread(self.check)
        except Exception as error:
            on_error(error)

    def _may_have_changed(self) -> bool:
        is_old = time.monotonic() - self._since > _TRUSTED_SECONDS
        return any(is_old or version_of(path) != version for path, version in self._versions.items())
