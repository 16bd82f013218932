"""What agents call. An agent reaches only what an open exchange awaits from it."""

import asyncio
import re
import time
from contextlib import ExitStack
from typing import Any

from grpc import StatusCode

from fedge.blob import CHUNK_BYTES, Blob
from fedge.daemon.threads import in_thread, stop
from fedge.errors import BadInput
from fedge.exchange.reply import Cause
from fedge.link.identity import Subject
from fedge.link.transfer import Arrival, Corrupt
from fedge.v1 import PROTOCOL
from fedge.v1 import fleet_pb2 as pb
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.live.exchange import Exchange
from fedge_coordinator.live.fleet import TakenOver
from fedge_coordinator.live.job_log import source_of
from fedge_coordinator.live.session import Session
from fedge_coordinator.rounds.events import Alive, Declined, Failed
from fedge_coordinator.services.access import Context, Service, admit, allow, read
from fedge_coordinator.store.database import NotLeading
from fedge_coordinator.store.members import AGENT
from fedge_coordinator.trust.refusals import TurnedAway

_MAX_STANDING_BYTES = 8192
_MAX_RESULT_FIELDS_BYTES = 8192
_MAX_HELD = 256
_MAX_REASON = 4096
_WRITES_AT_ONCE, _WRITE_TURN_SECONDS = 256, 0.25


class FleetService(Service):
    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__(coordinator)
        self._fleet = coordinator.fleet
        self._write_turns = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._uploads: dict[tuple[str, str], asyncio.Task[Any]] = {}

    @allow(AGENT, on_any_link=True)
    async def Connect(self, _: object, context: Context, caller: Subject) -> None:
        with self._counted(caller):
            first = await read(context)
            if not first or not first.hello.protocol or first.ByteSize() > _MAX_STANDING_BYTES:
                raise BadInput(f"a stream starts with a Hello of at most {_MAX_STANDING_BYTES} bytes")
            session = Session(caller, first.hello.standing, first.hello.version, first.hello.boot, context.peer())
            await self._open(session)
            self._coordinator.rollouts.greet(session.name)
            listening = asyncio.create_task(self._listen(session, context))
            try:
                while not isinstance(message := await session.outbox.get(), str):
                    await self._write(message, context)
                    # It may hold a model, and thousands of streams wait here.
                    del message
            finally:
                listening.cancel()
                self._fleet.close(session, "its connection ended")
        # A stream that its own renewal has replaced is superseded too, but that is no clash.
        if ban := self._coordinator.registrar.ban_of(caller):
            raise ban
        self._coordinator.database.check_leading()
        await context.abort(StatusCode.ABORTED, message)

    @allow(AGENT)
    async def Download(self, _: object, context: Context, caller: Subject) -> None:
        with self._counted(caller):
            while want := await read(context):
                exchange = await self._still_awaiting(want.assignment, caller, context)
                if not want.offset:
                    await exchange.context.check_stored()
                    exchange = await self._still_awaiting(want.assignment, caller, context)
                if not (blob := exchange.assignments.blob(caller.name, want.digest)):
                    await context.abort(StatusCode.NOT_FOUND, "that blob is not part of the assignment")
                if want.length > CHUNK_BYTES or want.offset + want.length > blob.size:
                    raise BadInput("that range is too long, or lies outside the blob")
                exchange.tally.bytes_down += want.length
                await context.write(pb.Chunk(data=blob.read(want.offset, want.length)))

    @allow(AGENT)
    async def Upload(self, _: object, context: Context, caller: Subject) -> None:
        with self._counted(caller):
            result = (await read(context) or pb.UploadPiece()).result
            exchange = await self._still_awaiting(result.assignment, caller, context)
            if not self._admits(exchange, caller.name, result):
                await context.abort(StatusCode.NOT_FOUND, "the result was rejected")
            key, this_call = (result.assignment, caller.name), asyncio.current_task()
            assert this_call
            # The call that a dead link left behind must let go of the file first.
            while older := self._uploads.get(key):
                await stop(older)
            self._uploads[key] = this_call
            try:
                payload = await self._receive(result, caller, context)
                await self._fleet.until_it_counts(caller, context.peer())
                await self._fleet.deliver(caller.name, result, payload)
            except Corrupt as error:
                await context.abort(StatusCode.DATA_LOSS, str(error))
            except OSError as error:
                exchange.fail(error)
                raise
            finally:
                del self._uploads[key]

    @allow(AGENT, on_any_link=True)
    async def Ping(self, _: pb.PingRequest, context: Context, caller: Subject) -> pb.Welcome:
        return self._welcome(caller)

    async def _open(self, session: Session) -> None:
        registrar, caller = self._coordinator.registrar, session.subject
        self._fleet.check_may_open(session)
        await admit(registrar, caller)
        session.lacks_new_root = registrar.authority.is_of_old_root(caller) and not session.boot
        self._fleet.open(session, lambda: self._welcome(caller))

    async def _write(self, message: pb.CoordinatorMessage, context: Context) -> None:
        """gRPC copies a message twice, so a large cohort is written to in turns. A slow link gives up its turn."""
        await self._write_turns.acquire()
        turn = ExitStack()
        turn.callback(self._write_turns.release)
        turn.callback(asyncio.get_running_loop().call_later(_WRITE_TURN_SECONDS, turn.close).cancel)
        with turn:
            await context.write(message)

    async def _receive(self, result: pb.Result, caller: Subject, context: Context) -> Blob:
        digest, size = result.payload.digest, result.payload.size
        exchange = await self._still_awaiting(result.assignment, caller, context)
        path, spare = exchange.assignments.upload_file(caller.name, digest)
        with await in_thread(Arrival, path, digest, size, spare) as arrival:
            await context.write(pb.Offset(offset=arrival.offset))
            while arrival.offset < size and (piece := await read(context)):
                exchange = await self._still_awaiting(result.assignment, caller, context)
                arrival.append(data := piece.data)
                exchange.tally.bytes_up += len(data)
                await context.write(pb.Offset(offset=arrival.offset))
            await self._still_awaiting(result.assignment, caller, context)
            if arrival.offset < size:
                await context.abort(StatusCode.ABORTED, "the upload ended early")
            return arrival.finish()

    async def _still_awaiting(self, assignment: str, caller: Subject, context: Context) -> Exchange:
        """Checked for each chunk, which is also a sign of life."""
        if not (exchange := self._fleet.awaiting(assignment, caller.name)):
            await context.abort(StatusCode.NOT_FOUND, "no such assignment is open for this agent")
        exchange.feed(Alive(caller.name))
        return exchange

    def _admits(self, exchange: Exchange, agent: str, result: pb.Result) -> bool:
        if result.ByteSize() > _MAX_RESULT_FIELDS_BYTES or not re.fullmatch("[0-9a-f]{64}", result.payload.digest):
            exchange.feed(Failed(agent, "its result is malformed"))
            return False
        return exchange.admit(agent, result)

    def _welcome(self, caller: Subject) -> pb.Welcome:
        authority = self._coordinator.registrar.authority
        return pb.Welcome(
            protocol=PROTOCOL,
            time=time.time(),
            jobs=self._coordinator.scheduler.unfinished,
            roots_digest="" if self._fleet.clashes.must_renew(caller) else Blob.of(authority.roots.encode()).digest,
            roots=authority.roots if authority.is_of_old_root(caller) else "",
        )

    async def _listen(self, session: Session, context: Context) -> None:
        try:
            while (message := await read(context)) and self._fleet.is_open(session):
                kind = message.WhichOneof("kind")
                if kind in ("result", "failure", "log"):
                    await self._fleet.until_it_counts(session.subject, session.link)
                match kind:
                    case "result":
                        await self._take_result(session.name, message.result)
                    case "heartbeat":
                        for held in message.heartbeat.held[:_MAX_HELD]:
                            self._take_heartbeat(session.name, held)
                    case "failure":
                        self._take_failure(session.name, message.failure)
                    case "standing" if message.ByteSize() <= _MAX_STANDING_BYTES:
                        self._fleet.change_standing(session, message.standing)
                    case "log":
                        self._take_log(session.name, message.log)
                del message
        except (TurnedAway, TakenOver, NotLeading) as error:
            self._fleet.close(session, str(error))
        finally:
            self._fleet.close(session, "its connection ended")

    async def _take_result(self, agent: str, result: pb.Result) -> None:
        payload = Blob.of(result.payload.data)
        result.payload.ClearField("data")
        if (exchange := self._fleet.awaiting(result.assignment, agent)) and self._admits(exchange, agent, result):
            if (payload.digest, payload.size) != (result.payload.digest, result.payload.size):
                return exchange.feed(Failed(agent, "its payload does not match its digest"))
            exchange.tally.bytes_up += payload.size
            await self._fleet.deliver(agent, result, payload)
        return None

    def _take_heartbeat(self, agent: str, held: pb.Heartbeat.Held) -> None:
        runner = self._coordinator.scheduler.runners.get(held.job)
        if exchange := self._fleet.awaiting(held.assignment, agent):
            exchange.feed(Alive(agent, held.progress[:100], held.is_stalled))
        # Work of the current round, or of any in an asynchronous job, may be about to be asked for again.
        elif not runner or (runner.round > held.round and not runner.job.method.is_asynchronous):
            self._fleet.send(agent, pb.CoordinatorMessage(withdrawal=pb.Withdrawal(assignment=held.assignment)))

    def _take_failure(self, agent: str, failure: pb.Failure) -> None:
        if exchange := self._fleet.awaiting(failure.assignment, agent):
            reason = failure.reason[:_MAX_REASON]
            exchange.feed(
                Declined(agent, reason) if failure.declined else Failed(agent, reason, Cause.of_fault(failure.fault))
            )

    def _take_log(self, agent: str, log: pb.Log) -> None:
        runner = self._coordinator.scheduler.runners.get(log.job)
        # What an agent prints would show that it is in a secret sample.
        if not runner or runner.job.samples_in_secret:
            return
        if runner.job.dataset in self._fleet.sessions[agent].standing.datasets:
            self._coordinator.job_log.add_output(log.job, source_of(agent), log.text)
