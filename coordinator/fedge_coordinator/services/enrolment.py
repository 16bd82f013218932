"""Joining and renewing: the only calls open to a caller with no certificate."""

import time
from collections.abc import Callable
from functools import partial

from grpc import StatusCode

from fedge.daemon.threads import in_thread
from fedge.v1.enrolment_pb2 import Certificate, JoinRequest, RenewRequest
from fedge_coordinator import metrics
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.services.access import Context, Service, note_any_clash, report

# For each address: 50 requests a second, after a first 200. A refused one counts as ten.
_RATE, _BURST, _REFUSAL_COST = 50.0, 200.0, 10
_MAX_ADDRESSES = 10_000


class RateLimit:
    def __init__(self) -> None:
        # For each address, when all that it has spent will have been earned back.
        self._paid_off_at: dict[str, float] = {}

    def allows(self, address: str, now: float) -> bool:
        return self._paid_off_at.get(address, now) - now < _BURST / _RATE

    def charge(self, address: str, cost: float, now: float) -> None:
        self._paid_off_at[address] = max(self._paid_off_at.pop(address, now), now) + cost / _RATE
        if len(self._paid_off_at) > _MAX_ADDRESSES:
            del self._paid_off_at[next(iter(self._paid_off_at))]


class EnrolmentService(Service):
    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__(coordinator)
        self._limit = RateLimit()

    async def Join(self, request: JoinRequest, context: Context) -> Certificate:
        join = self._coordinator.registrar.join
        return await self._issue(
            partial(join, request.secret, request.name, request.signing_request, request.as_agent), context
        )

    async def Renew(self, request: RenewRequest, context: Context) -> Certificate:
        renew = self._coordinator.registrar.renew
        return await self._issue(
            partial(renew, request.certificate, request.signing_request, request.signature), context
        )

    async def _issue(self, certify: Callable[[], str], context: Context) -> Certificate:
        address = context.peer().rpartition(":")[0]
        if not self._limit.allows(address, time.monotonic()):
            metrics.ENROLMENTS.labels("limited").inc()
            await context.abort(StatusCode.RESOURCE_EXHAUSTED, "too many enrolments from this address; wait a little")
        self._limit.charge(address, 1, time.monotonic())
        self._coordinator.registrar.follow_files()
        try:
            certificate = await in_thread(certify)
        except Exception as error:
            metrics.ENROLMENTS.labels("refused").inc()
            self._limit.charge(address, _REFUSAL_COST - 1, time.monotonic())
            note_any_clash(self._coordinator, error)
            await report(error, context)
        metrics.ENROLMENTS.labels("issued").inc()
        return Certificate(certificate=certificate, roots=self._coordinator.registrar.authority.roots)
