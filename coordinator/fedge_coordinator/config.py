"""The schema of coordinator.toml."""

import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from fedge.link.address import DEFAULT_PORT, join_address, split_address
from fedge.link.channel import is_loopback
from fedge.settings.schema import Name, Seconds, parse_toml
from fedge.worker.policy import CodePolicy

FILE_NAME = "coordinator.toml"


def _check_host(host: str) -> str:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*", host, re.ASCII):
            return host.lower()
        raise ValueError(f"{host!r} is not a host name or an IP address; a port goes in --port") from None
    if address.is_unspecified:
        raise ValueError(f"devices cannot dial {host}; give the name or address by which they reach this machine")
    return str(address)


def _check_address(address: str) -> str:
    host, port = split_address(address)
    return join_address(_check_host(host), port)


def _check_absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError(f"{path} must be an absolute path")
    return path


class Config(CodePolicy):
    hosts: list[Annotated[str, AfterValidator(_check_host)]] = Field(min_length=1, max_length=32)
    port: int = Field(DEFAULT_PORT, ge=1, le=65534)
    listen: list[str] = []
    # In a cluster, the addresses of all coordinators.
    coordinators: list[Annotated[str, AfterValidator(_check_address)]] = Field([], max_length=32)
    certificate_lifetime: Annotated[Seconds, Field(ge=5, le=10 * 365 * 86400)] = 7 * 86400
    renewal_window: Seconds = 180 * 86400
    # Public data that a job's method may use here, such as for distillation.
    datasets: dict[Name, Annotated[Path, AfterValidator(_check_absolute)]] = {}

    @property
    def addresses(self) -> list[str]:
        return list(dict.fromkeys([*self.coordinators, *(join_address(host, self.port) for host in self.hosts)]))

    @property
    def names(self) -> list[str]:
        """For the certificate."""
        return list(dict.fromkeys(split_address(address)[0] for address in self.addresses))

    @property
    def interfaces(self) -> list[str]:
        if self.listen or not all(map(is_loopback, self.hosts)):
            return self.listen or ["::"]
        return sorted({"127.0.0.1" if host == "localhost" else host for host in self.hosts})


def read_values(state_dir: Path) -> dict[str, Any]:
    """The file as it is written, for changing it."""
    return parse_toml((state_dir / FILE_NAME).read_bytes(), str(state_dir / FILE_NAME))
