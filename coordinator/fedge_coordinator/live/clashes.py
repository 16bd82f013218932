"""Tells two devices with one identity from one device that has restarted. It does no I/O and reads no clock.

A newcomer always takes over at once, since the older stream may be dead. If the agent that it replaced comes back,
there are two. The older one then counts and is told to renew, which leaves the other with a superseded certificate.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from fedge.link.identity import Subject
from fedge_coordinator.live.session import Session

# An agent that is replaced while it lives is back by then. Until then, what the newcomer delivers waits.
RETURN_SECONDS = 3.0
# A refused copy calls at least twice in this time.
CLEAR_SECONDS = 600.0
# How long the copy that counts may be away, before it has renewed, and keep its place.
_PLACE_SECONDS = 60.0
# Agents of version 0.1.0 do not say which start they are. Two of them take over from each other far more often than
# one could notice a dead link. The number is even, so that the last turn is the older one's.
_TURNS, _TURNS_SECONDS = 4, 30.0
_MOST_BOOTS = 8


@dataclass(slots=True)
class _Copies:
    # The starts that were let in, the latest last, and those that were then found to be another device's.
    boots: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    turns: list[float] = field(default_factory=list)
    # The key that two devices are known to hold, until the one that counts has another.
    shared_key: str = ""
    left_at: float = -math.inf


class Clashes:
    def __init__(self) -> None:
        self._copies: defaultdict[str, _Copies] = defaultdict(_Copies)
        # By member, when a second copy was last heard.
        self._heard_at: dict[str, float] = {}

    def refuses(self, newcomer: Session, older: Session | None, now: float) -> bool:
        copies = self._copies[newcomer.subject.id]
        if not newcomer.boot:
            return older is not None and self.must_renew(newcomer.subject)
        return newcomer.boot in copies.refused and (older is not None or now - copies.left_at < _PLACE_SECONDS)

    def let_in(self, newcomer: Session, older: Session | None, now: float) -> bool:
        """Returns whether its coming proves that there are two."""
        copies, key = self._copies[newcomer.subject.id], newcomer.subject.key
        is_unnamed_turn = older is not None and older.subject.key == key and not (older.boot and newcomer.boot)
        copies.turns = [at for at in copies.turns if is_unnamed_turn and now - at < _TURNS_SECONDS]
        copies.turns += [now] if is_unnamed_turn else []
        is_back = newcomer.boot in copies.boots[:-1]
        is_clash = is_back or len(copies.turns) >= _TURNS
        if is_clash:
            self._refuse_others(copies, newcomer, older)
        if older and (older.boot != newcomer.boot or len(copies.turns) > 1):
            newcomer.counts_from = now + RETURN_SECONDS
        elif older:
            newcomer.counts_from = older.counts_from
        if newcomer.boot and newcomer.boot not in copies.boots:
            copies.boots = [*copies.boots, newcomer.boot][-_MOST_BOOTS:]
        copies.refused = [boot for boot in copies.refused if boot != newcomer.boot][-_MOST_BOOTS:]
        copies.shared_key = key if is_clash or key == copies.shared_key else ""
        return is_clash

    def note_left(self, session: Session, now: float) -> None:
        self._copies[session.subject.id].left_at = now

    def note_second_copy(self, subject: Subject, now: float) -> bool:
        """Returns whether that is news."""
        is_news = subject.id not in self.current(now)
        self._heard_at[subject.id] = now
        return is_news

    def is_undecided(self, subject: Subject) -> bool:
        """Whether certificates cannot yet tell its copies apart."""
        return subject.id in self._copies and bool(self._copies[subject.id].shared_key)

    def must_renew(self, subject: Subject) -> bool:
        return self.is_undecided(subject) and self._copies[subject.id].shared_key == subject.key

    def current(self, now: float) -> set[str]:
        """The ids of the members that have a clash."""
        return {member for member, heard_at in self._heard_at.items() if now - heard_at < CLEAR_SECONDS}

    def forget(self, member_id: str) -> None:
        self._copies.pop(member_id, None)
        self._heard_at.pop(member_id, None)

    def _refuse_others(self, copies: _Copies, keeper: Session, older: Session | None) -> None:
        if keeper.boot in copies.boots:
            kept = copies.boots.index(keeper.boot) + 1
            copies.refused += copies.boots[kept:]
            del copies.boots[kept:]
        elif older and older.boot:
            copies.refused.append(older.boot)
            copies.boots.remove(older.boot)
        copies.turns = []
