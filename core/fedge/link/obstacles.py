"""What can stand between a caller and the coordinator."""

from enum import StrEnum

from fedge.errors import FedgeError


class Obstacle(StrEnum):
    NO_SUCH_HOST = "no_such_host"
    NO_ROUTE = "no_route"
    CONNECTION_REFUSED = "connection_refused"
    # As a load balancer does between two leaders.
    HUNG_UP = "hung_up"
    CLOCK = "clock"
    TLS = "tls"
    CONNECTION_LOST = "connection_lost"


# Met before any handshake, so that trying again costs next to nothing.
OF_THE_NETWORK = frozenset({Obstacle.NO_SUCH_HOST, Obstacle.NO_ROUTE, Obstacle.CONNECTION_REFUSED, Obstacle.HUNG_UP})


class Unreachable(FedgeError):
    """The coordinator may just be restarting."""

    code: Obstacle

    def __init__(self, code: Obstacle, message: str) -> None:
        super().__init__(message)
        self.code = code
