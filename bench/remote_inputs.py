"""Blocks a second from a provider in another process: in batches, against one request for each block."""

import multiprocessing
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from fedge.streams import Block, Remote, serve

BLOCKS, TARGET = 200_000, 10


def provide(path: Path) -> None:
    rows = np.random.default_rng(0).random((BLOCKS, 3), np.float32)
    serve(path, {"gyro": [Block(index, index, row) for index, row in enumerate(rows)]})


def rate(remote: Remote, blocks: int) -> float:
    began = time.perf_counter()
    assert sum(1 for _ in islice(remote, blocks)) == blocks
    return blocks / (time.perf_counter() - began)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "socket")
        provider = multiprocessing.Process(target=provide, args=[path], daemon=True)
        provider.start()
        while provider.is_alive() and not path.exists():
            time.sleep(0.1)
        time.sleep(0.1)
        single = max(rate(Remote(path, "gyro", batch=1), BLOCKS // 20) for _ in range(3))
        batched = max(rate(Remote(path, "gyro"), BLOCKS) for _ in range(3))
    print(f"one by one {single:,.0f} blocks/s, in batches {batched:,.0f}: {batched / single:.1f}x (target {TARGET}x)")
    sys.exit(batched < TARGET * single)
