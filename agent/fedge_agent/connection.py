"""One connection to the coordinator: its stream, and the transfers beside it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc

from fedge.blob import INLINE_BYTES, Blob
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.link.channel import client_options, credentials
from fedge.link.identity import Identity
from fedge.link.refusals import Refusal, refusal_in
from fedge.link.transfer import Arrival, Corrupt, Pacer, read_reply
from fedge.v1 import fleet_pb2 as pb
from fedge.v1.fleet_pb2_grpc import FleetServiceStub
from fedge.v1.rollout_pb2 import Holdings, Lineup
from fedge.v1.rollout_pb2_grpc import RolloutServiceStub

log = logging.getLogger(__name__)

_WELCOME_SECONDS = 30
# How gRPC reports a call that has ended. CancelledError is its word for a channel closed on this side.
_CALL_ENDED = (grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError, ConnectionError, asyncio.CancelledError)

# Told of each chunk: its direction, its length, and how much of the transfer is then done.
OnBytes = Callable[[str, int, float], None]


class LinkLost(Exception):
    """`code`, `str()` and `refusal` are the coordinator's reason, if it gave one."""

    def __init__(
        self, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE, details: str = "", refusal: Refusal | None = None
    ) -> None:
        super().__init__(details)
        self.code, self.refusal = code, refusal


class TooLate(Exception):
    """The coordinator no longer awaits this work."""


class Connection:
    def __init__(self, address: str, identity: Identity, proxy: str | None) -> None:
        self.address, self.identity = address, identity
        # Completed, with the cause, as soon as any call finds the connection broken.
        self.lost: asyncio.Future[LinkLost] = asyncio.get_running_loop().create_future()
        self._channel = grpc.aio.secure_channel(address, credentials(identity), client_options(address, proxy))
        self._stub, self._models = FleetServiceStub(self._channel), RolloutServiceStub(self._channel)
        self._stream = self._stub.Connect()
        self._outbox: asyncio.Queue[pb.AgentMessage] = asyncio.Queue()
        self._pacers = {"down": Pacer(), "up": Pacer()}
        self._tasks = [asyncio.create_task(self._write())]

    async def greet(self, hello: pb.Hello) -> pb.Welcome:
        self.send(pb.AgentMessage(hello=hello))
        try:
            async with asyncio.timeout(_WELCOME_SECONDS), self._guard(self._stream):
                welcome: pb.Welcome = (await read_reply(self._stream)).welcome
                return welcome
        except (TimeoutError, TooLate):
            raise LinkLost from None

    def listen(self, on_message: Callable[[pb.CoordinatorMessage], None]) -> None:
        self._tasks.append(asyncio.create_task(self._read(on_message)))

    def send(self, message: pb.AgentMessage) -> None:
        self._outbox.put_nowait(message)

    @property
    def backlog(self) -> int:
        return self._outbox.qsize()

    async def download(
        self, assignment: str, blob: pb.Blob, path: Path, spare: Path, allow: Callable[[int], int], on_bytes: OnBytes
    ) -> None:
        """`allow` says how many of the missing bytes may come next, or raises."""
        with await in_thread(Arrival, path, blob.digest, blob.size, spare) as arrival:
            while missing := blob.size - arrival.offset:
                stop = arrival.offset + allow(missing)
                await self._pull(self._stub.Download, assignment, blob, arrival, stop, on_bytes)
            arrival.finish()

    async def fetch_model(self, version: str, blob: pb.Blob, arrival: Arrival, stop: int, on_bytes: OnBytes) -> None:
        await self._pull(self._models.Fetch, version, blob, arrival, stop, on_bytes)

    async def sync_models(self, holdings: Holdings) -> Lineup:
        async with self._transfer(lambda: self._models.Sync(holdings)) as call:
            lineup: Lineup = await call
            return lineup

    def can_inline(self, payload: Blob, assignment: pb.Assignment) -> bool:
        """In one message, a payload holds up heartbeats no longer than as much in chunks would."""
        return payload.size <= max(INLINE_BYTES, min(assignment.max_riding_bytes, self._pacers["up"].in_flight_bytes))

    def send_whole(self, result: pb.Result, payload: Blob, on_bytes: OnBytes) -> None:
        message = pb.AgentMessage(result=result)
        message.result.payload.data = payload.read()
        on_bytes("up", payload.size, 1)
        self.send(message)

    async def upload(self, result: pb.Result, payload: Blob, allow: Callable[[int], None], on_bytes: OnBytes) -> None:
        """`allow` is told how many bytes the coordinator lacks, and may raise."""
        async with self._transfer(self._stub.Upload) as call:
            await call.write(pb.UploadPiece(result=result))
            offset = (await read_reply(call)).offset
            allow(payload.size - offset)
            return await self._pacers["up"].pump(
                call,
                offset,
                payload.size,
                lambda offset, length: pb.UploadPiece(data=payload.read(offset, length)),
                lambda reply, length: on_bytes("up", length, reply.offset / payload.size),
            )

    async def close(self) -> None:
        self._lose(LinkLost())
        for task in self._tasks:
            task.cancel()
        await self._channel.close()

    async def _pull(
        self, method: Callable[[], Any], whose: str, blob: pb.Blob, arrival: Arrival, stop: int, on_bytes: OnBytes
    ) -> None:
        def want(offset: int, length: int) -> pb.Want:
            return pb.Want(assignment=whose, digest=blob.digest, offset=offset, length=length)

        def take(chunk: pb.Chunk, length: int) -> None:
            arrival.append(chunk.data)
            on_bytes("down", length, arrival.offset / blob.size)

        async with self._transfer(method) as call:
            await self._pacers["down"].pump(call, arrival.offset, stop, want, take)

    async def _write(self) -> None:
        try:
            while True:
                await self._stream.write(await self._outbox.get())
        except _CALL_ENDED:
            # The reader finds the stream ended too, and with the reason.
            return

    async def _read(self, on_message: Callable[[pb.CoordinatorMessage], None]) -> None:
        try:
            async with self._guard(self._stream):
                while True:
                    on_message(await read_reply(self._stream))
        except Exception as error:
            if not isinstance(error, LinkLost | TooLate | FedgeError):
                log.exception("a fault in fedge, on a message from the coordinator")
            self._lose(LinkLost(grpc.StatusCode.INTERNAL, repr(error)))

    @asynccontextmanager
    async def _transfer(self, method: Callable[[], Any]) -> AsyncIterator[Any]:
        if self.lost.done():
            raise self.lost.result()
        call = method()
        try:
            async with self._until_lost(), self._guard(call):
                yield call
        finally:
            call.cancel()

    @asynccontextmanager
    async def _until_lost(self) -> AsyncIterator[None]:
        """gRPC never wakes the first write of a call whose channel is closed before the call has got through."""

        async def expire_once_lost() -> None:
            await asyncio.wait([self.lost])
            deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watching = asyncio.create_task(expire_once_lost())
                try:
                    yield
                finally:
                    watching.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise
            raise self.lost.result() from None

    @asynccontextmanager
    async def _guard(self, call: Any) -> AsyncIterator[None]:
        """Turn the ways in which a call can end into TooLate, Corrupt or LinkLost."""
        try:
            yield
        except _CALL_ENDED:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            lost = await _cause_of_end(call) if call.done() else LinkLost()
            if lost.code == grpc.StatusCode.DATA_LOSS:
                raise Corrupt(str(lost)) from None
            # With a full disk, the coordinator pauses the job and asks again later.
            if lost.code in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.RESOURCE_EXHAUSTED):
                raise TooLate from None
            self._lose(lost)
            raise lost from None

    def _lose(self, cause: LinkLost) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)


async def _cause_of_end(call: Any) -> LinkLost:
    return LinkLost(await call.code(), await call.details(), refusal_in(await call.trailing_metadata()))
