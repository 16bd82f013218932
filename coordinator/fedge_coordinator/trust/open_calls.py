"""The calls that are being answered, so that a caller who is shut out can be stopped in the middle of one."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fedge.link.identity import Subject


@dataclass(eq=False, slots=True)
class _Call:
    caller: Subject
    task: asyncio.Task[object]
    ended: asyncio.Future[None]
    refusal: Exception | None = None


class OpenCalls:
    """Used on the event loop alone."""

    def __init__(self, refusal_of: Callable[[Subject], Exception | None]) -> None:
        self._refusal_of, self._calls = refusal_of, set[_Call]()

    @contextmanager
    def watching(self, caller: Subject) -> Iterator[None]:
        """The block is cancelled if its caller is shut out, and then raises the refusal."""
        task = asyncio.current_task()
        assert task
        call = _Call(caller, task, task.get_loop().create_future())
        self._calls.add(call)
        try:
            yield
        except asyncio.CancelledError:
            if not call.refusal or task.uncancel():
                raise
            raise call.refusal from None
        finally:
            self._calls.remove(call)
            call.ended.set_result(None)

    def cut_refused(self) -> list[asyncio.Future[None]]:
        """Returns a future for each such call, which is done once that call can have no more effect."""
        # A call that sets this off checks its own caller next.
        for call in (call for call in self._calls if call.task is not asyncio.current_task()):
            if not call.refusal and (refusal := self._refusal_of(call.caller)):
                call.refusal = refusal
                call.task.cancel()
        return [call.ended for call in self._calls if call.refusal]
