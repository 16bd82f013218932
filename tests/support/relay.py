"""A TCP relay on loopback that fails as real links do."""

import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass(eq=False)
class Flow:
    sockets: list
    is_black: bool = False
    active_at: float = field(default_factory=time.monotonic)


class Relay:
    def __init__(self, target_port, host="127.0.0.1", port=0):
        self._target, self._listener = target_port, socket.create_server((host, port))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self.flows, self.connections = [], 0
        self.moved = {"up": 0, "down": 0}
        # Once this many bytes have moved in a direction, `on_limit` is called, once. By default it cuts the link.
        self.limit, self.on_limit = {}, self.cut
        self.forget_idle_after = self.bytes_per_second = None
        self.is_down = False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    def cut(self):
        flows, self.flows = self.flows, []
        for flow in flows:
            for end in flow.sockets:
                _close(end)

    def black_hole(self):
        """The open flows swallow everything from now on, and send no reset."""
        for flow in self.flows:
            flow.is_black = True

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    if self.is_down:
                        raise ConnectionRefusedError
                    far = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    near.close()
                    continue
                self.connections += 1
                self.flows.append(flow := Flow([near, far]))
                for direction, source, sink in (("up", near, far), ("down", far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(flow, direction, source, sink), daemon=True).start()

    def _pump(self, flow, direction, source, sink):
        with suppress(OSError):
            while data := source.recv(4096 if self.bytes_per_second else 65536):
                if self.forget_idle_after and time.monotonic() - flow.active_at > self.forget_idle_after:
                    flow.is_black = True
                if flow.is_black:
                    continue
                flow.active_at = time.monotonic()
                time.sleep(len(data) / self.bytes_per_second if self.bytes_per_second else 0)
                sink.sendall(data)
                self.moved[direction] += len(data)
                if self.moved[direction] >= self.limit.get(direction, float("inf")):
                    del self.limit[direction]
                    self.on_limit()
        if not flow.is_black:
            _close(source), _close(sink)


def _close(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
