"""An agent's transfers end with their connection."""

import asyncio
import socket

import pytest

from fedge.link.identity import Identity
from fedge.v1 import fleet_pb2 as pb
from fedge_agent.connection import Connection, LinkLost
from support.stores import new_installation


@pytest.mark.parametrize("seconds", [0, 0.1])
def test_a_download_that_has_not_got_through_ends_when_its_connection_is_closed(tmp_path, seconds):
    async def scenario(address):
        connection = Connection(address, Identity.load(new_installation(tmp_path / "c") / "admin.toml"), None)
        blob, is_asking = pb.Blob(digest="a" * 64, size=10), asyncio.Event()

        def allow(missing):
            is_asking.set()
            return missing

        download = asyncio.create_task(
            connection.download("id", blob, tmp_path / "blob", tmp_path / "spare", allow, print)
        )
        await is_asking.wait()
        await asyncio.sleep(seconds)
        await connection.close()
        with pytest.raises(LinkLost):
            await asyncio.wait_for(download, 5)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(scenario(f"127.0.0.1:{silent.getsockname()[1]}"))
