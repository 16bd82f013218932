"""The coordinator's time, carried on by the time since boot, so that a wrong clock here cannot upset renewal."""

import logging
import time

from fedge import text
from fedge.link.identity import BACKDATE_SECONDS
from fedge_agent import metrics

log = logging.getLogger(__name__)


class Clock:
    def __init__(self) -> None:
        self.fault = ""
        self.set(time.time())

    def set(self, now: float) -> None:
        self._epoch = now - time.clock_gettime(time.CLOCK_BOOTTIME)

    def now(self) -> float:
        return self._epoch + time.clock_gettime(time.CLOCK_BOOTTIME)

    def check(self, is_connected: bool) -> None:
        """Compare the device's own clock with it."""
        skew = time.time() - self.now()
        metrics.CLOCK_SKEW.set(skew)
        if abs(skew) < BACKDATE_SECONDS or not is_connected:
            self.fault = ""
        elif not self.fault:
            difference = f"{text.duration(abs(skew))} {'ahead of' if skew > 0 else 'behind'}"
            self.fault = f"clock fault: this device is {difference} the coordinator; synchronise it"
            log.warning(self.fault)
