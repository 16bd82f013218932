import errno

__all__ = ["BadInput", "FedgeError"]


class FedgeError(Exception):
    """A failure whose message is written for the user. It never quotes a device's data."""

    exit_status = 1
    # For programs, which must never go by the message.
    code = "failed"


class BadInput(FedgeError, ValueError):
    """What the user typed or supplied is wrong."""

    exit_status = 2
    code = "bad_input"


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
