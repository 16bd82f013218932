"""The one loop that starts a script again when it has fallen short."""

import itertools
from collections.abc import Callable
from typing import TypeVar

from fedge.errors import FedgeError
from fedge.exchange.reply import FellShort, Replies
from fedge.exchange.script import Ask, Script, through
from fedge.exchange.who import SameCohort
from fedge_coordinator.rounds.attendance import QUICK_TRIES, TRIES, Attendance, by_reason, pause_after

T = TypeVar("T")


def retrying(attendance: Attendance, script: Callable[[int], Script[T]]) -> Script[T]:
    """`script` is given the number of its attempt. Those who were lost rest, so that the next goes without them.

    Losing an agent for the first time is progress of a kind. Any other setback uses up a try, and earns a pause.
    """
    lost, tries = set[str](), 0
    for attempt in itertools.count():
        try:
            return (yield from through(_whole_or_short, script(attempt)))
        except FellShort as short:
            reason = ": ".join(filter(None, [str(short), by_reason(short.lost)]))
            tries += short.lost.keys() <= lost
            if tries >= (TRIES if short.lost else QUICK_TRIES):
                raise FedgeError(f"in {attempt + 1} tries, {reason}") from None
            lost.update(short.lost)
            attendance.note_lost(short.lost)
            attendance.paused_until, attendance.paused_because = attendance.now + pause_after(tries), reason
    raise AssertionError


def _whole_or_short(ask: Ask) -> Script[Replies]:
    replies: Replies = yield ask
    if isinstance(ask.who, SameCohort) and len(replies) < len(ask.who.agents):
        raise FellShort("the sites of the round did not all stay to its end", replies.absent)
    return replies
