"""gRPC settings for flaky links, and the proxy to dial through."""

import ipaddress
from contextlib import suppress
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import grpc

from fedge.blob import CHUNK_BYTES
from fedge.link.address import split_address
from fedge.link.identity import Identity

Options = list[tuple[str, int | str]]


def _both_sides(keepalive_seconds: int) -> Options:
    return [
        ("grpc.keepalive_time_ms", keepalive_seconds * 1000),
        ("grpc.keepalive_timeout_ms", 15_000),
        ("grpc.http2.ping_timeout_ms", 15_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        # Its traces would take memory for each connection, and nothing reads them.
        ("grpc.enable_channelz", 0),
    ]


SERVER_OPTIONS: Options = [
    *_both_sides(keepalive_seconds=30),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.max_receive_message_length", CHUNK_BYTES + 4096),
    ("grpc.max_concurrent_streams", 16),
    # Otherwise a second coordinator could bind the same port and take half of the agents.
    ("grpc.so_reuseport", 0),
]
_CLIENT_OPTIONS: Options = [
    *_both_sides(keepalive_seconds=10),
    # Each channel dials afresh, so that reconnecting follows fedge's back-off and not gRPC's.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
]


def proxy_for(address: str) -> str | None:
    """The proxy that https_proxy and no_proxy choose, in either letter case. Loopback is always direct."""
    host, _ = split_address(address)
    if is_loopback(host) or proxy_bypass_environment(host):
        return None
    return getproxies_environment().get("https")


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def client_options(address: str, proxy: str | None = None) -> Options:
    proxy = proxy or proxy_for(address)
    return [*_CLIENT_OPTIONS, ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0)]


def watchful_options(address: str) -> Options:
    """For a stream of small messages, which is cheap to open again: it gives up on a frozen coordinator in 10 s."""
    sooner = {"grpc.keepalive_time_ms": 6000, "grpc.keepalive_timeout_ms": 4000, "grpc.http2.ping_timeout_ms": 4000}
    return list((dict(client_options(address)) | sooner).items())


def credentials(identity: Identity) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(identity.roots.encode(), identity.key.encode(), identity.certificate.encode())
