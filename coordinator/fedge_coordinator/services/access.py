"""Who is calling, whether they may, and how errors reach them."""

import functools
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import grpc
from grpc import StatusCode

from fedge.daemon.threads import in_thread
from fedge.errors import BadInput, FedgeError
from fedge.link.identity import Subject
from fedge.link.keys import subject_of
from fedge.v1.admin_pb2 import Document
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.store.database import NotLeading, storage_trouble
from fedge_coordinator.store.members import AGENT, PEOPLE, Refused
from fedge_coordinator.trust.registrar import Expired

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
_CODES = {
    NotLeading: StatusCode.UNAVAILABLE,
    Expired: StatusCode.UNAUTHENTICATED,
    Refused: StatusCode.PERMISSION_DENIED,
    BadInput: StatusCode.INVALID_ARGUMENT,
    FedgeError: StatusCode.FAILED_PRECONDITION,
}
# gRPC drops a status whose text is much longer.
_MAX_DETAILS = 2000
_MAX_CALLS_OF_AN_AGENT = 8


class Service:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._calls: Counter[str] = Counter()

    @contextmanager
    def _counted(self, caller: Subject) -> Iterator[None]:
        if self._calls[caller.id] >= _MAX_CALLS_OF_AN_AGENT:
            raise FedgeError(f"{caller.name} already has {_MAX_CALLS_OF_AN_AGENT} calls open")
        self._calls[caller.id] += 1
        try:
            yield
        finally:
            self._calls[caller.id] -= 1


def allow(role: str) -> Callable[[Callable[..., Awaitable[Any]]], Callable[..., Awaitable[Any]]]:
    """Guard a handler, which is then also given its caller. A person's role admits those above it."""
    admitted = (AGENT,) if role == AGENT else PEOPLE[PEOPLE.index(role) :]

    def decorate(handler: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        @functools.wraps(handler)
        async def guarded(service: Service, request: Any, context: Context) -> Any:
            try:
                caller = _subject_of(next(iter(context.auth_context()["x509_pem_cert"])))
                registrar = service._coordinator.registrar
                if not registrar.knows(caller):
                    await in_thread(registrar.adopt, caller)
                registrar.check(caller)
                if caller.role not in admitted:
                    raise Refused(f"this takes the role {role}, and {caller.name} has the role {caller.role}")
                return await handler(service, request, context, caller)
            except Exception as error:
                await report(error, context)

        return guarded

    return decorate


async def report(error: Exception, context: Context) -> NoReturn:
    if isinstance(error, grpc.aio.BaseError):
        raise error
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            await context.abort(code, str(error)[:_MAX_DETAILS])
    if trouble := storage_trouble(error):
        await context.abort(StatusCode.RESOURCE_EXHAUSTED, trouble)
    log.error("a call failed", exc_info=error)
    await context.abort(StatusCode.INTERNAL, f"a fault in the coordinator ({type(error).__name__}); see its log")


def document(value: object) -> Document:
    return Document(json=json.dumps(value))


async def read(context: Context) -> Any:
    """The next message of a stream, or None at its end."""
    message = await context.read()
    return None if message is grpc.aio.EOF else message


@functools.lru_cache(maxsize=1024)
def _subject_of(certificate: bytes) -> Subject:
    return subject_of(certificate.decode())
