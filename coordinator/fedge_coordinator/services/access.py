"""Who is calling, whether they may for as long as the call lasts, and how errors reach them."""

import asyncio
import functools
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

import grpc
from grpc import StatusCode

from fedge.daemon.threads import in_thread
from fedge.errors import BadInput, FedgeError
from fedge.link.identity import Subject
from fedge.link.keys import subject_of
from fedge.link.refusals import REFUSAL_KEY, Refusal
from fedge.v1.admin_pb2 import Document
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.live.fleet import TakenOver
from fedge_coordinator.store.database import NotLeading, storage_trouble
from fedge_coordinator.store.members import AGENT, PEOPLE, Refused
from fedge_coordinator.trust.refusals import TurnedAway
from fedge_coordinator.trust.registrar import Registrar

log = logging.getLogger(__name__)

T = TypeVar("T")
Context = grpc.aio.ServicerContext[Any, Any]
Handler = Callable[..., Awaitable[Any]]
_CODES = {
    NotLeading: StatusCode.UNAVAILABLE,
    TakenOver: StatusCode.ABORTED,
    Refused: StatusCode.PERMISSION_DENIED,
    BadInput: StatusCode.INVALID_ARGUMENT,
    FedgeError: StatusCode.FAILED_PRECONDITION,
}
# Raises if the current call may not go on.
_check_call: ContextVar[Callable[[], None]] = ContextVar("check_call")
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


def allow(role: str, *, on_any_link: bool = False) -> Callable[[Handler], Handler]:
    """Guard a handler, which is then also given its caller. A person's role admits those above it.

    The handler is cancelled if its caller is shut out meanwhile. Unless `on_any_link`, an agent that has a stream
    must call on the same connection, so that no copy of it can act under its name.
    """
    admitted = (AGENT,) if role == AGENT else PEOPLE[PEOPLE.index(role) :]

    def decorate(handler: Handler) -> Handler:
        @functools.wraps(handler)
        async def guarded(service: Service, request: Any, context: Context) -> Any:
            coordinator = service._coordinator
            try:
                caller = _subject_of(next(iter(context.auth_context()["x509_pem_cert"])))
                coordinator.registrar.follow_files()
                # While two devices have one identity, only the stream that is let in may supersede the other's key.
                await admit(coordinator.registrar, caller, is_a_use=not coordinator.fleet.clashes.is_undecided(caller))
                if caller.role not in admitted:
                    raise Refused(f"this takes the role {role}, and {caller.name} has the role {caller.role}")
                link = context.peer() if role == AGENT and not on_any_link else None
                _check_call.set(check := functools.partial(_check_open_call, coordinator, caller, link))
                with coordinator.registrar.open_calls.watching(caller):
                    check()
                    return await handler(service, request, context, caller)
            except Exception as error:
                # A transfer may have set out just before its own agent's renewal, which is no sign of another copy.
                if on_any_link:
                    note_any_clash(coordinator, error)
                await report(error, context)

        return guarded

    return decorate


async def admit(registrar: Registrar, caller: Subject, is_a_use: bool = True) -> None:
    """Let a call begin, or raise. The first use of a certificate supersedes those before it."""
    if not (registrar.is_up_to_date_on(caller) or registrar.ban_of(caller)):
        try:
            await in_thread(registrar.take_into_use if is_a_use else registrar.adopt, caller)
        except Exception as error:
            # A full disk must lock nobody out. The next call tries again.
            if not (storage_trouble(error) and registrar.knows(caller)):
                raise
        if caller.role != AGENT:
            registrar.open_calls.cut_refused()
    registrar.check(caller)


async def see_through(work: Coroutine[Any, Any, T]) -> T:
    """For what must not be left half done. A cancelled call waits for it, and so does whoever revokes its caller."""
    running = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.shield(running)
        raise


def note_any_clash(coordinator: Coordinator, error: Exception) -> None:
    if isinstance(error, TurnedAway) and error.shows_a_clash:
        coordinator.fleet.note_clash(error.subject)


async def report(error: Exception, context: Context) -> NoReturn:
    if isinstance(error, grpc.aio.BaseError):
        raise error
    if isinstance(error, TurnedAway):
        await context.abort(_status_of(error), str(error), ((REFUSAL_KEY, error.code.value),))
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
    _check_call.get()()
    return None if message is grpc.aio.EOF else message


def _check_open_call(coordinator: Coordinator, caller: Subject, link: str | None) -> None:
    registrar = coordinator.registrar
    coordinator.database.check_leading()
    if registrar.authority.is_of_old_root(caller):
        registrar.follow_files()
    if ban := registrar.ban_of(caller):
        raise ban
    if link:
        coordinator.fleet.check_link(caller, link)


def _status_of(error: TurnedAway) -> StatusCode:
    """On UNAUTHENTICATED a caller soon tries again, and a command reads its profile anew."""
    may_have_renewed = error.code == Refusal.SUPERSEDED and error.subject.role != AGENT
    is_passing = may_have_renewed or error.code == Refusal.EXPIRED
    return StatusCode.UNAUTHENTICATED if is_passing else StatusCode.PERMISSION_DENIED


@functools.lru_cache(maxsize=1024)
def _subject_of(certificate: bytes) -> Subject:
    return subject_of(certificate.decode())
