"""When the owner lets the device work, and how much it may transfer."""

from contextlib import suppress
from datetime import date, datetime
from pathlib import Path

import psutil

from fedge import text
from fedge_agent.config import Config, parse_hours

# Work held for the heat goes on once the device is this much cooler than its ceiling.
_COOLING_DEGREES = 5


def hottest() -> float | None:
    return max((sensor.current for chip in psutil.sensors_temperatures().values() for sensor in chip), default=None)


def is_on_battery() -> bool:
    battery = psutil.sensors_battery()
    return battery is not None and battery.power_plugged is False


def is_within(hours: list[str], now: datetime) -> bool:
    minute = now.hour * 60 + now.minute
    spans = map(parse_hours, hours)
    return any(start <= minute < end if start < end else not end <= minute < start for start, end in spans)


class Limits:
    def __init__(self, usage_file: Path) -> None:
        # Why work must stop, and why it must only wait. Either keeps new work away.
        self.forbids = self.too_hot = ""
        self._usage_file, self._day, self._spent = usage_file, date.today(), 0
        self._refused_bytes = 0
        with suppress(OSError, ValueError):
            day, spent = usage_file.read_text().split()
            self._day, self._spent = date.fromisoformat(day), int(spent)
        self._saved = self._spent

    def sits_out(self, config: Config) -> str:
        return self.forbids or self.too_hot or self.over_budget(config, self._refused_bytes)

    def look(self, config: Config, now: datetime) -> None:
        if now.date() != self._day:
            self._day, self._spent, self._refused_bytes = now.date(), 0, 0
        if config.hours and not is_within(config.hours, now):
            self.forbids = f"outside its training hours, {', '.join(config.hours)}"
        else:
            self.forbids = "on battery power" if config.mains_only and is_on_battery() else ""
        ceiling = config.max_temperature
        is_hot = ceiling and (hottest() or 0) > ceiling - _COOLING_DEGREES * bool(self.too_hot)
        self.too_hot = f"cooling down from over {ceiling:g} °C" if is_hot else ""

    def refusal(self, config: Config, planned_bytes: int) -> str:
        """Why work that moves this much may not start. The device then sits out until it could."""
        if reason := self.over_budget(config, planned_bytes):
            self._refused_bytes = planned_bytes
        return reason

    def left(self, config: Config) -> int | None:
        """Of today's bytes; None if there is no budget."""
        return None if config.daily_bytes is None else max(0, config.daily_bytes - self._spent)

    def spend(self, transferred: int) -> None:
        self._spent += transferred

    def save(self, config: Config) -> None:
        if config.daily_bytes is not None and self._spent != self._saved:
            # One short write in place, which works on a full disk too.
            with suppress(OSError):
                self._usage_file.touch()
                with self._usage_file.open("r+") as file:
                    file.write(f"{self._day} {self._spent:020}\n")
                self._saved = self._spent

    def over_budget(self, config: Config, planned_bytes: int) -> str:
        if config.daily_bytes is None or self._spent + planned_bytes <= config.daily_bytes:
            return ""
        return f"its daily byte budget of {text.size(config.daily_bytes)} has too little left"
