"""Logging to stderr or, under systemd with the `systemd` extra, to the journal with FEDGE_JOB and FEDGE_ROUND."""

import importlib.util
import logging
import os

from fedge.text import printable


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Messages and exceptions quote other machines, whose lines must not pass for ours.
        return printable(super().format(record)).replace("\n", "\n  | ")


def start_logging(daemon: str) -> None:
    stderr = os.fstat(2)
    to_journal = os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
    handler: logging.Handler = logging.StreamHandler()
    if to_journal and importlib.util.find_spec("systemd"):
        from systemd.journal import JournalHandler

        handler = JournalHandler(SYSLOG_IDENTIFIER=f"fedge-{daemon}")
    handler.setFormatter(_Printable("%(message)s" if to_journal else "%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger(f"fedge_{daemon}").setLevel(logging.INFO)
    # A log on a full disk must not take the daemon with it.
    logging.raiseExceptions = False


def about(job: str, round_number: int = 0) -> dict[str, object]:
    """Journal fields, for a log call's `extra`."""
    return {"FEDGE_JOB": job, "FEDGE_ROUND": round_number}
