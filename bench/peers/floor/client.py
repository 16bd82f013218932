"""The floor's client."""

import asyncio
import hashlib

import grpc
import numpy as np

from peers.app import ADDRESS, PARAMS, ROUNDS
from peers.floor.wire import CA, CERTIFICATE, CHUNKS, KEY


async def main() -> None:
    weights = np.zeros(PARAMS, np.float32)
    async with grpc.aio.secure_channel(ADDRESS, grpc.ssl_channel_credentials(CA, KEY, CERTIFICATE)) as channel:
        call = channel.stream_stream("/floor/rounds")()
        for _ in range(ROUNDS):
            for chunk in CHUNKS:
                weights[chunk] = np.frombuffer(await call.read(), np.float32)
            hashlib.sha256(weights).digest()
            weights += 1
            hashlib.sha256(weights).digest()
            for chunk in CHUNKS:
                await call.write(weights[chunk].tobytes())
        await call.done_writing()
        await call.read()


if __name__ == "__main__":
    asyncio.run(main())
