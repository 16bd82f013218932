"""A shaped link between a lab and a second network."""

import contextlib
from collections.abc import Iterator

import psutil

from harness import Lab

HOST, DEVICES_HOST = "192.0.2.1", "192.0.2.2"


@contextlib.contextmanager
def slow_link(lab: Lab, mbit: int) -> Iterator[list[str]]:
    """Join the lab to a second network, and give the words that run a command there. Neither has another route."""
    holder = lab.spawn("devices", "unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec sleep infinity")
    lab.wait_for(lambda: lab.log("devices"), "the devices' network")
    far = ["nsenter", f"--net=/proc/{holder}/ns/net"]
    lab.run("veth", *f"ip link add slow type veth peer name slow netns {holder}".split())
    shape = f"root tbf rate {mbit}mbit burst {max(32, mbit)}kb latency 100ms"
    for side, host in (([], HOST), (far, DEVICES_HOST)):
        commands = f"ip address add {host}/30 dev slow && ip link set slow up && tc qdisc add dev slow {shape}"
        lab.run("shape", *side, "sh", "-c", commands)
    yield far
    lab.run("veth", "ip", "link", "delete", "slow")


def link_mb(device: str = "slow") -> float:
    counters = psutil.net_io_counters(pernic=True, nowrap=False)[device]
    # Loopback receives all that it sends.
    return (counters.bytes_sent + counters.bytes_recv * (device != "lo")) / 1e6


def wait_for_port(lab: Lab, port: int) -> None:
    def is_listening() -> bool:
        return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in psutil.net_connections())

    lab.wait_for(is_listening, "the server to listen")
