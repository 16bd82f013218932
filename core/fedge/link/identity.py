"""A device's or a person's key, certificate and coordinator, in one file that is replaced whole.

The file repeats what its certificate says, so that the agent's daemon need not hold a certificate parser in memory.
"""

import tomllib
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import tomli_w

from fedge.errors import BadInput
from fedge.files import write_durably

# Certificates start this long before they are issued, so that a clock that is a little behind accepts them.
BACKDATE_SECONDS = 300
_FORMAT = 1


@dataclass(frozen=True, slots=True)
class Subject:
    """Who a certificate speaks for. `id` tells apart two enrolments under one name."""

    name: str
    role: str
    id: str
    generation: int
    issued: float
    expires: float

    @property
    def renew_at(self) -> float:
        """Two thirds through its life, less up to 5%, so that a batch enrolled together spreads out."""
        jitter = int(self.id[:2], 16) / 255 * 0.05
        return self.issued + (self.expires - self.issued) * (2 / 3 - jitter)


@dataclass(frozen=True)
class Identity:
    addresses: list[str]
    roots: str
    certificate: str
    key: str
    subject: Subject

    @classmethod
    def load(cls, path: Path) -> "Identity":
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            if values.pop("format") == _FORMAT:
                return cls(subject=Subject(**values.pop("subject")), **values)
        except (ValueError, KeyError, TypeError):
            raise BadInput(f"{path} is not a fedge identity, or is damaged; enrol again with a new token") from None
        raise BadInput(f"{path} was written by a newer fedge; upgrade this one")

    def following(self, cluster: list[str], reached_at: str) -> "Identity":
        """With a cluster's addresses, unless it is reached by a way that it does not know, such as a tunnel."""
        return replace(self, addresses=cluster) if reached_at in cluster and cluster != self.addresses else self

    def save(self, path: Path) -> None:
        write_durably(path, tomli_w.dumps({"format": _FORMAT, **asdict(self)}, multiline_strings=True).encode())
