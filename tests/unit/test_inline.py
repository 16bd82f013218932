"""Which results go inline in their message, and which are uploaded in chunks."""

import asyncio
from types import SimpleNamespace

from fedge.blob import INLINE_BYTES, WHOLE_BYTES, Blob
from fedge.link import transfer
from fedge.v1 import fleet_pb2 as pb
from fedge_agent.connection import Connection


def upload(pacer, monkeypatch, bytes_a_second):
    """Over a link that answers each chunk once it has carried it."""
    now, lengths = [0.0], []
    monkeypatch.setattr(transfer, "time", SimpleNamespace(monotonic=lambda: now[0]))

    async def write(length):
        lengths.append(length)

    async def read():
        now[0] += lengths.pop(0) / bytes_a_second if lengths else 0

    call = SimpleNamespace(write=write, read=read, done_writing=read)
    asyncio.run(pacer.pump(call, 0, 4 * 2**20, lambda _, length: length, lambda *_: None))


def test_a_result_goes_inline_only_as_far_as_the_link_and_the_coordinator_allow(monkeypatch):
    link = SimpleNamespace(_pacers={"up": transfer.Pacer()})

    def is_inline(size, allowed=WHOLE_BYTES):
        return Connection.can_inline(link, Blob("", size, b""), pb.Assignment(max_riding_bytes=allowed))

    assert is_inline(INLINE_BYTES, allowed=0) and not is_inline(INLINE_BYTES + 1)
    upload(link._pacers["up"], monkeypatch, 10**7)
    assert is_inline(WHOLE_BYTES) and not is_inline(WHOLE_BYTES + 1) and not is_inline(200_000, allowed=100_000)
    upload(link._pacers["up"], monkeypatch, 8000)
    assert is_inline(INLINE_BYTES) and not is_inline(INLINE_BYTES + 1)
