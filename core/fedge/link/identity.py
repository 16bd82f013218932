"""A device's or a person's key, certificate and coordinator, in one file that is replaced whole."""

import tomllib
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import tomli_w

from fedge.errors import BadInput
from fedge.files import write_durably
from fedge.link.keys import Subject, load_certificates, load_key

_FORMAT = 1


@dataclass(frozen=True)
class Identity:
    addresses: list[str]
    roots: str
    certificate: str
    key: str

    @cached_property
    def subject(self) -> Subject:
        return Subject.of(self.certificate)

    @classmethod
    def load(cls, path: Path) -> "Identity":
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            if values.pop("format") == _FORMAT:
                identity = cls(**values)
                _ = identity.subject, load_key(identity.key), load_certificates(identity.roots)
                return identity
        except (ValueError, KeyError, TypeError, AttributeError):
            raise BadInput(f"{path} is not a fedge identity, or is damaged; enrol again with a new token") from None
        raise BadInput(f"{path} was written by a newer fedge; upgrade this one")

    def save(self, path: Path) -> None:
        write_durably(path, tomli_w.dumps({"format": _FORMAT, **asdict(self)}, multiline_strings=True).encode())
