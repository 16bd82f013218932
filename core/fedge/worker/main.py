"""The worker process: it confines itself, loads the task, and then serves requests one at a time."""

import gc
import io
import itertools
import json
import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from fedge.worker import sandbox
from fedge.worker.faults import classify, users_traceback
from fedge.worker.steps import Withdrawn, use_board
from fedge.worker.steps import step as note_step
from fedge.worker_messages import MAX_FILES, MAX_MESSAGE_BYTES, Fault, Request, Setup

_PROGRESS_SECONDS = 0.5
# DataLoader workers put sockets in the temporary folder, and hang if their paths pass 107 bytes.
_LONGEST_TEMP_FOLDER = 70


class Daemon:
    """The worker's end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._next_progress = 0.0

    def receive(self) -> tuple[Any, list[int]]:
        data, descriptors, *_ = socket.recv_fds(self._socket, MAX_MESSAGE_BYTES, MAX_FILES)
        if not data:
            os._exit(0)
        return json.loads(data), descriptors

    def send(self, **message: object) -> None:
        self._socket.send(json.dumps(message).encode())

    def progress(self, step: int, steps: int) -> None:
        note_step()
        if (now := time.monotonic()) > self._next_progress:
            self._next_progress = now + _PROGRESS_SECONDS
            self.send(step=int(step), steps=int(steps))


def _small_inputs(descriptor: int, sizes: dict[str, int]) -> dict[str, BinaryIO]:
    try:
        starts = itertools.accumulate(sizes.values(), initial=0)
        return {name: io.BytesIO(os.pread(descriptor, size, next(starts))) for name, size in sizes.items()}
    finally:
        os.close(descriptor)


def _forget_job_modules(setup: Setup) -> None:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_relative_to(setup.job_folder):
            del sys.modules[name]


def main() -> None:
    sandbox.die_with_parent()
    daemon, setup = Daemon(int(sys.argv[1])), Setup(**json.loads(sys.argv[3]))
    use_board(int(sys.argv[2]))
    # A script that the task imports may parse its command line, and should get its defaults.
    del sys.argv[1:]
    if setup.sandboxed:
        readable = [setup.job_folder, *filter(None, [setup.dataset]), *setup.also_readable]
        sandbox.confine(readable, [setup.scratch], setup.hidden, gpu=setup.device != "cpu")
    if len(setup.scratch) > _LONGEST_TEMP_FOLDER:
        tempfile.tempdir = f"/proc/{os.getpid()}/fd/{os.open(setup.scratch, os.O_PATH)}"
    # Imports leave almost no garbage, and looking for it takes a seventh of their time.
    gc.disable()
    # Only now, because NumPy and torch start threads, which the sandbox would not bind.
    from fedge.worker.choice import choose_runner

    runner = choose_runner(setup, daemon.progress)
    # Spares full collections all that was imported.
    gc.freeze()
    gc.enable()
    last_failure = ""
    while True:
        message, descriptors = daemon.receive()
        try:
            with ExitStack() as stack:
                files = iter(descriptors)
                inputs = _small_inputs(next(files), message["small"])
                inputs |= {name: stack.enter_context(os.fdopen(next(files), "rb")) for name in message["inputs"]}
                outputs = {name: stack.enter_context(os.fdopen(next(files), "wb")) for name in message["outputs"]}
                report = runner.run(Request(**message["request"]), inputs, outputs)
                for file in outputs.values():
                    file.truncate()
        except Withdrawn:
            daemon.send(fault=Fault.UNFIT, reason="the work was withdrawn", private="")
        except (Exception, SystemExit) as error:
            failure = classify(error, setup)
            # A thousand simulated agents may meet the same bug.
            if failure.private and str(failure) != last_failure:
                print(users_traceback(error, setup), end="", file=sys.stderr)
            last_failure = str(failure)
            # Half-read data may be cached by the runner, the task or its modules. A simulation's does not change.
            if failure.fault == Fault.DATA and not setup.split:
                _forget_job_modules(setup)
                runner = choose_runner(setup, daemon.progress)
            daemon.send(fault=failure.fault, reason=str(failure)[:2000], private=failure.private[:2000])
        else:
            daemon.send(**vars(report))
            continue
        # What the abandoned work held, such as its data and a DataLoader's processes.
        gc.collect()


if __name__ == "__main__":
    main()
