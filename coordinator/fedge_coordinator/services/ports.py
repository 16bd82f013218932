"""The two gRPC ports, and which services answer on each."""

import logging

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedge.errors import FedgeError
from fedge.link.address import join_address
from fedge.link.channel import SERVER_OPTIONS
from fedge.v1.admin_pb2_grpc import add_AdminServiceServicer_to_server
from fedge.v1.enrolment_pb2_grpc import add_EnrolmentServiceServicer_to_server
from fedge.v1.fleet_pb2_grpc import add_FleetServiceServicer_to_server
from fedge.v1.rollout_pb2_grpc import add_RolloutServiceServicer_to_server
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.services.admin import AdminService
from fedge_coordinator.services.enrolment import EnrolmentService
from fedge_coordinator.services.fleet import FleetService
from fedge_coordinator.services.health import HealthService
from fedge_coordinator.services.rollout import RolloutService
from fedge_coordinator.trust.server_certificate import ServerCertificate

log = logging.getLogger(__name__)

# Anyone may connect to the enrolment port, so it holds little for each caller, and not for long.
_ENROLMENT_OPTIONS = {
    "grpc.max_receive_message_length": 16384,
    "grpc.max_connection_age_ms": 60_000,
    "grpc.max_connection_age_grace_ms": 10_000,
    "grpc.max_allowed_incoming_connections": 1000,
}


class Ports:
    def __init__(self, coordinator: Coordinator, certificate: ServerCertificate) -> None:
        self._coordinator, self._certificate = coordinator, certificate
        self._services = EnrolmentService(coordinator), FleetService(coordinator), AdminService(coordinator)
        self._servers: list[grpc.aio.Server] = []
        self._listening_on: tuple[list[str], int] | None = None

    async def listen(self) -> None:
        """Open them, or move them if the settings have changed."""
        settings = self._coordinator.registrar.config
        if self._listening_on == (settings.interfaces, settings.port):
            return
        await self.close()
        enrolment, fleet, admin = self._services
        main = grpc.aio.server(options=SERVER_OPTIONS)
        # gRPC shows a client's certificate only on a port that requires one, so enrolment needs a second port.
        open_to_all = grpc.aio.server(options=list((dict(SERVER_OPTIONS) | _ENROLMENT_OPTIONS).items()))
        add_FleetServiceServicer_to_server(fleet, main)
        add_RolloutServiceServicer_to_server(RolloutService(self._coordinator), main)
        add_AdminServiceServicer_to_server(admin, main)
        serving = HealthService(self._coordinator)
        await serving.set("", health_pb2.HealthCheckResponse.SERVING)
        for server, port in ((main, settings.port), (open_to_all, settings.port + 1)):
            add_EnrolmentServiceServicer_to_server(enrolment, server)
            health_pb2_grpc.add_HealthServicer_to_server(serving, server)
            for address in (join_address(interface, port) for interface in settings.interfaces):
                try:
                    server.add_secure_port(address, self._certificate.credentials(server is main))
                except RuntimeError:
                    raise FedgeError(f"cannot listen on {address}: is another program using that port?") from None
        # The main port opens last, so whoever finds it open finds both.
        for server in (open_to_all, main):
            await server.start()
            self._servers.append(server)
        self._listening_on = settings.interfaces, settings.port
        log.info("listening on port %d, and on %d for enrolment", settings.port, settings.port + 1)

    async def close(self) -> None:
        while self._servers:
            await self._servers.pop().stop(grace=None)
