"""Whether this process leads or stands by, as systemd, Prometheus and a load balancer are told."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIServer

from fedge_coordinator import metrics
from fedge_coordinator.store.database import Database, NotLeading

log = logging.getLogger(__name__)


class Role:
    def __init__(self) -> None:
        # Set once it listens, or has found that it cannot lead just now.
        self.is_known = asyncio.Event()
        self._leading: tuple[Database, Callable[[], str]] | None = None
        self._trouble, self._is_taking_over = "starting", False
        metrics.LEADER.set_function(self.is_leading)
        metrics.READY.set_function(self.is_ready)

    def take_over(self) -> None:
        """It holds the lock, and has yet to open its ports."""
        self._is_taking_over = True
        log.info(self.status())

    def lead(self, database: Database, status: Callable[[], str]) -> None:
        self._leading = database, status
        metrics.TURNS.inc()
        self.is_known.set()

    def stand_by(self, trouble: str = "") -> None:
        before, self._leading, self._trouble = (self._leading, self._trouble), None, trouble
        self._is_taking_over = False
        if before != (None, trouble):
            log.log(logging.WARNING if trouble else logging.INFO, self.status())
        for gauge in metrics.OF_THE_FLEET:
            gauge.clear()
        metrics.STORAGE_PAUSED.set(0)
        metrics.DAMAGED_FILES.set(0)
        self.is_known.set()

    def is_leading(self) -> bool:
        if not (leading := self._leading):
            return False
        try:
            leading[0].check_leading()
        except NotLeading:
            return False
        return True

    def is_ready(self) -> bool:
        """Whether it leads, or could."""
        return self.is_leading() or not (self._leading or self._trouble)

    def status(self) -> str:
        if leading := self._leading:
            return leading[1]()
        if self._is_taking_over:
            return "taking the lead"
        return f"cannot lead: {self._trouble}" if self._trouble else "standing by; another coordinator leads"

    def answer_on(self, server: WSGIServer) -> None:
        """/leader and /health, beside the metrics. They are open to all, so they say no more than yes or no."""
        checks, others = {"/leader": self.is_leading, "/health": self.is_ready}, server.get_app()
        assert others

        def application(environment: dict[str, Any], respond: Any) -> Iterable[bytes]:
            if not (check := checks.get(environment["PATH_INFO"])):
                return others(environment, respond)
            status = "200 OK" if check() else "503 Service Unavailable"
            respond(status, [("Content-Type", "text/plain")])
            return [f"{status}\n".encode()]

        server.set_app(application)
