"""The floor's server: one stream per client, which carries the model down and the update up."""

import asyncio
import hashlib
import os
import tempfile
from pathlib import Path

import grpc
import numpy as np

from peers.app import ADDRESS, CLIENTS, PARAMS, ROUNDS, record_round
from peers.floor.wire import CA, CERTIFICATE, CHUNKS, KEY


class Averager:
    def __init__(self) -> None:
        self.weights, self.total = np.zeros((2, PARAMS), np.float32)
        self.barrier = asyncio.Barrier(CLIENTS)

    async def rounds(self, _: object, context: grpc.aio.ServicerContext) -> None:
        for _ in range(ROUNDS):
            for chunk in CHUNKS:
                await context.write(self.weights[chunk].tobytes())
            await self.receive(context)
            if await self.barrier.wait() == 0:
                self.commit()
            await self.barrier.wait()

    async def receive(self, context: grpc.aio.ServicerContext) -> None:
        digest = hashlib.sha256()
        with tempfile.TemporaryFile() as spool:
            for _ in CHUNKS:
                raw = await context.read()
                digest.update(raw)
                if not np.isfinite(np.frombuffer(raw, np.float32)).all():
                    raise ValueError("an update is not finite")
                spool.write(raw)
            spool.seek(0)
            for chunk in CHUNKS:
                part = self.total[chunk]
                part += np.frombuffer(spool.read(part.nbytes), np.float32)

    def commit(self) -> None:
        np.divide(self.total, CLIENTS, out=self.weights)
        self.total[:] = 0
        hashlib.sha256(self.weights).digest()
        with Path("model").open("wb") as file:
            file.write(self.weights)
            file.flush()
            os.fsync(file.fileno())
        record_round(self.weights[chunk][-1] for chunk in CHUNKS)


async def main() -> None:
    handlers = {"rounds": grpc.stream_stream_rpc_method_handler(Averager().rounds)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("floor", handlers)])
    server.add_secure_port(ADDRESS, grpc.ssl_server_credentials([(KEY, CERTIFICATE)], CA, require_client_auth=True))
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(main())
