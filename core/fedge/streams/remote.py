"""The task's side of a remote input."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedge.errors import FedgeError
from fedge.streams import wire
from fedge.streams.group import Block


class ProviderError(FedgeError):
    """The owner's process refused, raised an exception or was too slow."""


class SystemFault(FedgeError):
    """The owner's process could not be reached, or the connection broke."""


class Remote:
    """The blocks of one served input. Each iteration starts at the first."""

    def __init__(self, path: str | Path, name: str, deadline: float = 30, batch: int = 1024) -> None:
        self._path, self._name, self._deadline, self._batch = str(path), name, deadline, batch
        #: Seconds spent waiting for the provider.
        self.waited = 0.0

    def __iter__(self) -> Iterator[Block]:
        with socket.socket(socket.AF_UNIX) as connection:
            with self._call():
                connection.settimeout(self._deadline)
                connection.connect(self._path)
            is_last = False
            while not is_last:
                with self._call():
                    blocks, is_last = self._fetch(connection)
                yield from blocks

    def _fetch(self, connection: socket.socket) -> tuple[list[Block], bool]:
        due = time.monotonic() + self._deadline

        def receive_into(buffer: memoryview) -> int:
            if (left := due - time.monotonic()) <= 0:
                raise TimeoutError
            connection.settimeout(left)
            return connection.recv_into(buffer)

        connection.sendall(wire.frame({"input": self._name, "blocks": self._batch}))
        header, body = wire.read_frame(receive_into)
        if "refused" in header:
            raise self._provider_error("it does not serve that input; its owner can add it to serve()")
        if "failed" in header:
            raise self._provider_error(f"it raised {header['failed']:.60}; its own log has the details")
        return wire.blocks_of(header, body), header["last"]

    @contextmanager
    def _call(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except TimeoutError:
            raise self._provider_error(f"it gave no answer within the deadline of {self._deadline:g} s") from None
        except (FileNotFoundError, ConnectionRefusedError):
            raise self._system_fault("nothing listens on its socket; start its provider") from None
        except PermissionError:
            raise self._system_fault("its socket is out of reach; check its mode, and [remote] in agent.toml") from None
        except (OSError, EOFError):
            raise self._system_fault("the connection broke; is its provider still running?") from None
        except (ValueError, LookupError, TypeError):
            raise self._system_fault("what answers on its socket is not fedge.streams.serve") from None
        finally:
            self.waited += time.monotonic() - began

    def _provider_error(self, what: str) -> ProviderError:
        return ProviderError(f"the data's provider failed on the input {self._name!r}: {what}")

    def _system_fault(self, what: str) -> SystemFault:
        return SystemFault(f"system fault on the input {self._name!r}: {what}")
