"""A device's or a person's key, certificate and coordinator, in one file that is replaced whole.

The file repeats what its certificate says, so that the agent's daemon need not hold a certificate parser in memory.
"""

import fcntl
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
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
    # The identifiers of its key, and of the key that signed it. Only the coordinator needs them, so they are not saved.
    key: str = field(default="", compare=False)
    root: str = field(default="", compare=False)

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

    @classmethod
    @contextmanager
    def locked(cls, path: Path) -> Iterator["Identity"]:
        """For changing the file. To save an older certificate over one that has been used would lock its holder out."""
        while True:
            # NFS locks only what is open for writing.
            with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                # Whoever had the lock may have replaced the file.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield cls.load(path)
                    return

    def following(self, cluster: list[str], reached_at: str) -> "Identity":
        """With a cluster's addresses, unless it is reached by a way that it does not know, such as a tunnel."""
        return replace(self, addresses=cluster) if reached_at in cluster and cluster != self.addresses else self

    def save(self, path: Path) -> None:
        values = asdict(self)
        del values["subject"]["key"], values["subject"]["root"]
        # Through a link, or its target would be left with a superseded certificate.
        write_durably(path.resolve(), tomli_w.dumps({"format": _FORMAT, **values}, multiline_strings=True).encode())
