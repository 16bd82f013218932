"""Which of several addresses has the coordinator. A dead or frozen one does not hold up the others."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedge.link.channel import Options
from fedge.link.obstacles import Obstacle, Unreachable

# In the trailer of a health check: the addresses of all of a cluster's coordinators, with spaces between.
ADDRESSES_KEY = "fedge-addresses"
# How long a standby may take to open its ports after the leader has closed its own.
_HANDOVER_SECONDS = 3.0
_COMMAND_SECONDS = 12.0
# The order of the addresses is a preference, so each has a head start on the next.
_HEAD_START_SECONDS = 1.0
# An address is dialled again while others are awaited. So is a silent one, since a balancer may choose better.
_AFTER_REFUSAL_SECONDS, _AFTER_SILENCE_SECONDS = 0.5, 3.0


@dataclass(frozen=True)
class Found:
    address: str
    # Open; the caller closes it.
    channel: grpc.Channel
    # Empty unless it is one of a cluster.
    addresses: list[str]


def find_coordinator(
    addresses: Sequence[str],
    credentials: grpc.ChannelCredentials,
    options: Callable[[str], Options],
    *,
    seconds: float,
    at_least: float = 0,
    is_wanted: Callable[[], bool] = lambda: True,
) -> Found | None:
    """The first to pass a health check. None after `seconds`, or once all have refused and `at_least` has passed."""
    start, untried = time.monotonic(), list(dict.fromkeys(addresses))
    due = {address: start + place * _HEAD_START_SECONDS for place, address in enumerate(untried)}
    outcomes: queue.SimpleQueue[tuple[str, grpc.Channel, list[str] | None]] = queue.SimpleQueue()
    awaited: set[grpc.Channel] = set()
    try:
        while (now := time.monotonic()) < start + seconds and is_wanted():
            for address in [address for address, when in due.items() if when <= now]:
                due[address], untried = now + _AFTER_SILENCE_SECONDS, [each for each in untried if each != address]
                awaited.add(channel := grpc.secure_channel(address, credentials, options(address)))
                threading.Thread(target=_check, args=(address, channel, outcomes.put), daemon=True).start()
            with suppress(queue.Empty):
                address, channel, told = outcomes.get(timeout=0.1)
                awaited.remove(channel)
                if told is not None:
                    return Found(address, channel, told)
                channel.close()
                due |= {address: time.monotonic() + _AFTER_REFUSAL_SECONDS} | dict.fromkeys(untried[:1], now)
                if not (untried or awaited) and time.monotonic() >= start + at_least:
                    break
        return None
    finally:
        for channel in awaited:
            channel.close()


def reach_coordinator(
    addresses: Sequence[str],
    credentials: grpc.ChannelCredentials,
    roots: str,
    options: Callable[[str], Options],
    proxy: str | None = None,
) -> Found | Unreachable | None:
    """For a command: it sits out a takeover. Otherwise it gives what is wrong, or None if that is not the network."""
    find = partial(find_coordinator, addresses, credentials, options, seconds=_COMMAND_SECONDS)
    if found := find(at_least=_HANDOVER_SECONDS if len(addresses) > 1 else 0):
        return found
    from fedge.link.diagnose import diagnose_all

    problem = diagnose_all(addresses, roots, proxy)
    if problem and problem.code != Obstacle.HUNG_UP:
        return problem
    return find(at_least=_COMMAND_SECONDS if problem else 0) or problem


def _check(address: str, channel: grpc.Channel, report: Callable[..., None]) -> None:
    told = None
    # ValueError: the channel was closed first.
    with suppress(grpc.RpcError, ValueError):
        # This fails at once where waiting for the channel would not.
        reply, call = HealthStub(channel).Check.with_call(HealthCheckRequest())
        if reply.status == HealthCheckResponse.SERVING:
            told = dict(call.trailing_metadata()).get(ADDRESSES_KEY, "").split()
    report((address, channel, told))
