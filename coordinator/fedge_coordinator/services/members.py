"""The admin service's calls about agents, people, their tokens and the audit log."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from fedge import text
from fedge.daemon.threads import in_thread
from fedge.errors import BadInput, FedgeError
from fedge.link.identity import Subject
from fedge.link.token import encode_token
from fedge.v1 import admin_pb2 as pb
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.services import member_views
from fedge_coordinator.services.access import Context, Service, allow, document
from fedge_coordinator.store.members import AGENT, PEOPLE, Member

_MAX_TOKEN_SECONDS = 366 * 86400
_MAX_TOKEN_USES = 1_000_000


class MemberCalls(Service):
    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__(coordinator)
        self._one_revocation = asyncio.Lock()

    @allow("viewer")
    async def ListAgents(self, _: pb.Nothing, context: Context, caller: Subject) -> pb.Document:
        resting = {runner.stored.name: runner.resting() for runner in self._coordinator.scheduler.runners.values()}
        clashing = self._coordinator.fleet.clashing()
        return document(await in_thread(member_views.agents, self._coordinator, resting, clashing))

    @allow("admin")
    async def ListPeople(self, _: pb.Nothing, context: Context, caller: Subject) -> pb.Document:
        return document(await in_thread(member_views.people, self._coordinator))

    @allow("admin")
    async def RevokeMember(self, request: pb.RevokeMemberRequest, context: Context, caller: Subject) -> pb.Document:
        if request.name == caller.name and not request.is_agent:
            raise FedgeError("you cannot revoke yourself; another admin can")
        revoke = partial(self._coordinator.registrar.revoke, request.name, request.is_agent, caller.name)
        await asyncio.shield(self._shut_out(revoke, caller))
        return document({"name": request.name, "state": "revoked"})

    @allow("admin")
    async def DeleteAgent(self, request: pb.DeleteAgentRequest, context: Context, caller: Subject) -> pb.Document:
        await asyncio.shield(self._delete(request.name, caller))
        return document({"name": request.name, "state": "deleted"})

    @allow("admin")
    async def CreateToken(self, request: pb.CreateTokenRequest, context: Context, caller: Subject) -> pb.Document:
        role, uses, ttl = request.role, request.uses, request.ttl_seconds
        if role not in (AGENT, *PEOPLE):
            raise BadInput(f"there is no role {role!r}; {text.suggest(role, (AGENT, *PEOPLE))}")
        if not (1 <= uses <= _MAX_TOKEN_USES and 0 < ttl <= _MAX_TOKEN_SECONDS):
            raise BadInput(f"a token has from 1 to {_MAX_TOKEN_USES} uses, and a --ttl above 0 and up to 366 days")
        registrar = self._coordinator.registrar
        token_id, secret = await in_thread(registrar.store.create_token, role, uses, ttl, caller.name)
        token = encode_token(registrar.config.addresses, registrar.authority.root, secret)
        expires = text.timestamp(time.time() + ttl)
        return document({"token": token, "id": token_id, "role": role, "uses": uses, "expires": expires})

    @allow("admin")
    async def ListTokens(self, _: pb.Nothing, context: Context, caller: Subject) -> pb.Document:
        return document(await in_thread(member_views.tokens, self._coordinator))

    @allow("admin")
    async def RevokeToken(self, request: pb.RevokeTokenRequest, context: Context, caller: Subject) -> pb.Document:
        await in_thread(self._coordinator.members.revoke_token, request.id, caller.name)
        return document({"id": request.id, "state": "revoked"})

    @allow("admin")
    async def ReadAudit(self, request: pb.AuditRequest, context: Context, caller: Subject) -> pb.Document:
        return document(await in_thread(member_views.audit, self._coordinator, request.limit))

    async def _shut_out(self, write: Callable[[], Member], caller: Subject) -> None:
        """By its end, nothing that the member had begun can still take effect."""
        coordinator, registrar = self._coordinator, self._coordinator.registrar
        async with self._one_revocation:
            # Or two admins could revoke each other.
            if ban := registrar.ban_of(caller):
                raise ban
            member = await in_thread(write)
        cut_calls = registrar.open_calls.cut_refused()
        if member.role == AGENT:
            coordinator.fleet.revoke(member)
            await coordinator.scheduler.drop_updates_of(member.name)
        await asyncio.gather(*cut_calls)

    async def _delete(self, name: str, caller: Subject) -> None:
        coordinator = self._coordinator
        await self._shut_out(partial(coordinator.registrar.delete_agent, name, caller.name), caller)
        # Its last report of its models may still have been waiting to be saved.
        await coordinator.rollouts.roster.save()
        await in_thread(coordinator.members.drop_holdings_of_deleted)
