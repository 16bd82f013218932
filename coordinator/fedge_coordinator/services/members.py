"""The admin service's calls about agents, people, their tokens and the audit log."""

import asyncio
import time

from fedge import text
from fedge.daemon.threads import in_thread
from fedge.errors import BadInput, FedgeError
from fedge.link.identity import Subject
from fedge.link.token import encode_token
from fedge.v1 import admin_pb2 as pb
from fedge_coordinator.services import member_views
from fedge_coordinator.services.access import Context, Service, allow, document
from fedge_coordinator.store.members import AGENT, PEOPLE

_MAX_TOKEN_SECONDS = 366 * 86400
_MAX_TOKEN_USES = 1_000_000


class MemberCalls(Service):
    @allow("viewer")
    async def ListAgents(self, _: pb.Nothing, context: Context, caller: Subject) -> pb.Document:
        resting = {runner.stored.name: runner.resting() for runner in self._coordinator.scheduler.runners.values()}
        return document(await in_thread(member_views.agents, self._coordinator, resting))

    @allow("admin")
    async def ListPeople(self, _: pb.Nothing, context: Context, caller: Subject) -> pb.Document:
        return document(await in_thread(member_views.people, self._coordinator))

    @allow("admin")
    async def RevokeMember(self, request: pb.RevokeMemberRequest, context: Context, caller: Subject) -> pb.Document:
        if request.name == caller.name and not request.is_agent:
            raise FedgeError("you cannot revoke yourself; another admin can")
        await asyncio.shield(self._revoke(request, caller))
        return document({"name": request.name, "state": "revoked"})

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

    async def _revoke(self, request: pb.RevokeMemberRequest, caller: Subject) -> None:
        coordinator = self._coordinator
        await in_thread(coordinator.registrar.revoke, request.name, request.is_agent, caller.name)
        if request.is_agent:
            coordinator.fleet.revoke(request.name)
            await coordinator.scheduler.drop_updates_of(request.name)
