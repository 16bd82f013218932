"""gRPC's standard health check. Its answer also tells a caller the addresses of all coordinators."""

from grpc_health.v1 import health, health_pb2

from fedge.link.finding import ADDRESSES_KEY
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.services.access import Context, report
from fedge_coordinator.store.database import NotLeading


class HealthService(health.aio.HealthServicer):  # type: ignore[misc]
    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__()
        self._coordinator = coordinator

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> health_pb2.HealthCheckResponse:
        try:
            self._coordinator.database.check_leading()
        except NotLeading as error:
            await report(error, context)
        if (config := self._coordinator.registrar.config).coordinators:
            context.set_trailing_metadata([(ADDRESSES_KEY, " ".join(config.addresses))])
        return await super().Check(request, context)
