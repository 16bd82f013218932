"""The owner's `daily_bytes`. A transfer reserves its bytes first, so that several together cannot pass it."""

import math
from contextlib import suppress
from datetime import date
from pathlib import Path

from fedge import text
from fedge.worker_messages import Fault, WorkFailed

# What a download that is spread over days leaves of each day's budget, for small jobs.
_ROOM_SHARE = 0.25
# The most that a kill can make the agent forget.
_UNSAVED_SHARE = 0.01


class OverBudget(WorkFailed):
    """The device sits out this work, and no other."""

    def __init__(self, why: str) -> None:
        super().__init__(Fault.UNFIT, f"sitting out ({why})")
        self.why = why


class Budget:
    def __init__(self, usage_file: Path) -> None:
        self.daily: float = math.inf
        self._usage_file, self._day, self.spent = usage_file, date.today(), 0
        self._reserved: dict[object, int] = {}
        with suppress(OSError, ValueError):
            day, spent = usage_file.read_text().split()
            self._day, self.spent = date.fromisoformat(day), int(spent)
        self._saved = self.spent

    @property
    def is_limited(self) -> bool:
        return self.daily < math.inf

    @property
    def room(self) -> int:
        return int(_ROOM_SHARE * self.daily) if self.is_limited else 0

    @property
    def name(self) -> str:
        return f"its daily byte budget of {text.size(self.daily)}"

    @property
    def too_little_left(self) -> str:
        return f"{self.name} has too little left"

    def look(self, daily: int | None, today: date) -> None:
        self.daily = math.inf if daily is None else daily
        if today != self._day:
            self._day, self.spent = today, 0

    def left(self, user: object = None) -> float:
        """Of today's bytes, those that nobody else has reserved."""
        others = sum(self._reserved.values()) - self._reserved.get(user, 0)
        return max(0, self.daily - self.spent - others)

    def reserve(self, user: object, length: int) -> None:
        """All of it, or raise OverBudget. What the user has reserved already counts towards it."""
        if length > self.daily:
            raise OverBudget(f"{text.size(length)} to send can never fit {self.name}")
        if length > self.left(user):
            raise OverBudget(self.too_little_left)
        self._reserved[user] = max(length, self._reserved.get(user, 0))

    def reserve_part(self, user: object, length: int, leaves_room: bool) -> int:
        """As much of a download as today allows. Raises OverBudget if that is none."""
        part = int(min(length, self.left(user) - self.room * leaves_room))
        if part <= 0:
            raise OverBudget(self.too_little_left)
        self.reserve(user, part)
        return part

    def spend(self, length: int, user: object = None) -> None:
        self.spent += length
        if user in self._reserved:
            self._reserved[user] = max(0, self._reserved[user] - length)
        if abs(self.spent - self._saved) > _UNSAVED_SHARE * self.daily:
            self.save()

    def release(self, user: object) -> None:
        self._reserved.pop(user, None)
        self.save()

    def save(self) -> None:
        if self.is_limited and self.spent != self._saved:
            # One short write in place, which works on a full disk too.
            with suppress(OSError):
                self._usage_file.touch()
                with self._usage_file.open("r+") as file:
                    file.write(f"{self._day} {self.spent:020}\n")
                self._saved = self.spent
