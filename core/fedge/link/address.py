from urllib.parse import urlsplit

from fedge.errors import BadInput

DEFAULT_PORT = 7443


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit("//" + address)
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise BadInput(f"{address!r} is not HOST:PORT")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def enrolment_address(address: str) -> str:
    host, port = split_address(address)
    return join_address(host, port + 1)
