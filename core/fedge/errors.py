class FedgeError(Exception):
    """A failure whose message is written for the user. It never quotes a device's data."""

    exit_status = 1


class BadInput(FedgeError, ValueError):
    """What the user typed or supplied is wrong."""

    exit_status = 2
