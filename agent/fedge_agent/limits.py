"""When the owner lets the device work, and how much it may transfer."""

from datetime import datetime
from pathlib import Path

import psutil

from fedge_agent.budget import Budget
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
        self.budget = Budget(usage_file)

    def sits_out(self, config: Config) -> str:
        """Of every job. Work that is too large for what is left of the budget is declined by itself."""
        is_spent = config.daily_bytes is not None and self.budget.spent >= config.daily_bytes
        return self.forbids or self.too_hot or (self.budget.too_little_left if is_spent else "")

    def look(self, config: Config, now: datetime) -> None:
        self.budget.look(config.daily_bytes, now.date())
        if config.hours and not is_within(config.hours, now):
            self.forbids = f"outside its training hours, {', '.join(config.hours)}"
        else:
            self.forbids = "on battery power" if config.mains_only and is_on_battery() else ""
        ceiling = config.max_temperature
        is_hot = ceiling and (hottest() or 0) > ceiling - _COOLING_DEGREES * bool(self.too_hot)
        self.too_hot = f"cooling down from over {ceiling:g} °C" if is_hot else ""
