import logging
from wsgiref.simple_server import WSGIServer

from prometheus_client import disable_created_metrics, start_http_server

from fedge.errors import FedgeError
from fedge.link.address import split_address


def serve_metrics(address: str | None, default_port: int) -> WSGIServer | None:
    """Serve on HOST:PORT, nowhere for "off", and on loopback if no address was given."""
    if address == "off":
        return None
    disable_created_metrics()  # type: ignore[no-untyped-call]
    host, port = split_address(address) if address else ("127.0.0.1", default_port)
    try:
        return start_http_server(port, host)[0]
    except OSError as error:
        problem = f"cannot serve metrics on {host}:{port} ({error.strerror}); give another --metrics HOST:PORT, or off"
        if address:
            raise FedgeError(problem) from None
        # Several agents may share a machine, and nobody asked for this port.
        logging.getLogger(__name__).warning(problem)
        return None
