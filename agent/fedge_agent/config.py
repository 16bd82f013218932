"""The schema of agent.toml: the owner's settings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import AfterValidator, ByteSize, Field, model_validator

from fedge.link.address import split_address
from fedge.settings import schema
from fedge.settings.privacy import Demands
from fedge.settings.schema import AnyCase, Name, OneOrMore, Seconds
from fedge.text import suggest
from fedge.worker.policy import CodePolicy

FILE_NAME = "agent.toml"
IDENTITY_FILE = "identity.toml"

_HINTS = """\
# The owner's settings. SIGHUP (systemctl reload fedge-agent) applies changes.
# coordinator = ["fl.example.org:7443"]   # default: the addresses in the token
# device = "auto"           # or "cpu", "cuda", "cuda:1"
# threads = 2
# memory = "2GiB"
# code = "any"              # or "approved" (fedge-agent approve HASH), or "builtin"
# hours = "22:00-06:00"
# mains_only = true
# max_temperature = 75
# daily_bytes = "500MB"
# models = ["cameras-*"]    # the promoted models that it takes; [] for none
# privacy = { secure_aggregation = true, min_cohort = 5, max_epsilon = 4 }
# share_logs = true         # job output and exception text may quote your data

"""


def parse_hours(text: str) -> tuple[int, int]:
    """Minutes after midnight of the start and the end."""
    match = re.fullmatch(r"\s*(\d\d?)(?:[:.]([0-5]\d))?\s*(?:-|\u2013|to)\s*(\d\d?)(?:[:.]([0-5]\d))?\s*", text)
    if match:
        start, end = (int(match[index]) * 60 + int(match[index + 1] or 0) for index in (1, 3))
        if start != end and max(start, end) <= 24 * 60:
            return start, end
    raise ValueError(f"{text!r} is not a span of the day on the 24-hour clock, such as '22:00-06:00'")


def _checked_by(parse: Any) -> AfterValidator:
    return AfterValidator(lambda text: parse(text) and text)


def _check_device(device: str) -> bool:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError(f"{device!r} is not auto, cpu, cuda or cuda:N")
    return True


def _check_proxy(url: str) -> bool:
    if not url.startswith("http://"):
        raise ValueError("write it as http://HOST:PORT")
    return True


def _absolute(path: Path) -> Path:
    if not path.expanduser().is_absolute():
        raise ValueError(f"{str(path)!r} must be an absolute path")
    return path.expanduser()


def _fits_a_socket(path: Path) -> Path:
    if len(bytes(path)) > 107:
        raise ValueError("a socket's path can have at most 107 bytes")
    return path


class Config(CodePolicy):
    # Default: the addresses in the token, or those that a cluster has given since.
    coordinator: Annotated[list[Annotated[str, _checked_by(split_address)]], OneOrMore] = []
    proxy: Annotated[str, _checked_by(_check_proxy)] | None = None
    datasets: dict[Name, Annotated[Path, AfterValidator(_absolute)]] = Field({}, max_length=32)
    # For each dataset, the inputs that the owner's own processes serve, and their sockets.
    remote: dict[Name, dict[Name, Annotated[Path, AfterValidator(_absolute), AfterValidator(_fits_a_socket)]]] = {}
    labels: dict[Name, Annotated[str, Field(max_length=64)]] = Field({}, max_length=32)
    device: Annotated[str, AnyCase, _checked_by(_check_device)] = "auto"
    threads: int | None = Field(None, ge=1)
    memory: Annotated[ByteSize, Field(ge=2**27)] | None = None
    warm_workers: int = Field(2, ge=1)
    worker_idle: Seconds = 120
    share_logs: bool = False
    privacy: Demands = Demands()
    hours: Annotated[list[Annotated[str, _checked_by(parse_hours)]], OneOrMore] = []
    mains_only: bool = False
    max_temperature: float | None = Field(None, ge=20, le=150)
    daily_bytes: ByteSize | None = None
    # Patterns for the names of the promoted models that the device takes.
    models: Annotated[list[str], OneOrMore] = ["*"]

    @model_validator(mode="after")
    def _remote_inputs_have_a_dataset(self) -> Self:
        for name in self.remote.keys() - self.datasets.keys():
            raise ValueError(f"[remote.{name}] names no dataset; {suggest(name, self.datasets)}")
        return self


def load(path: Path) -> Config:
    return schema.load(Config, path)


def render(values: Mapping[str, Any]) -> bytes:
    return (_HINTS + tomli_w.dumps(values)).encode()
