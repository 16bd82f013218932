"""A fault in the agent's own code costs the work at hand, and is never silent."""

import logging

from fedge.worker_messages import Fault, WorkFailed

log = logging.getLogger(__name__)


def system_fault(error: Exception, place: str) -> WorkFailed:
    """Logs the traceback. What goes to the coordinator has none of the error's text, which may quote data."""
    log.error("%s: a fault in fedge", place, exc_info=error)
    kind = type(error).__name__
    return WorkFailed(Fault.SYSTEM, f"system fault: an unexpected {kind} in the agent; its log has the traceback")
