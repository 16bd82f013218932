"""The certificate authority. Its keys live in one file, which is replaced whole."""

import ipaddress
import secrets
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import tomli_w
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey, EllipticCurvePublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedge.blob import Blob
from fedge.errors import BadInput
from fedge.files import write_durably
from fedge.link import keys
from fedge.link.identity import BACKDATE_SECONDS, Subject

FILE_NAME = "authority.toml"
_ROOT_SECONDS = 20 * 365 * 86400
_UNSOUND = (OSError, ValueError, TypeError, AttributeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion)


@dataclass(frozen=True)
class Authority:
    key: str
    root: str
    # During a rotation: the root before, and the new one's key certified by it. With that bridge in the
    # coordinator's chain, a device that knows only the old root still connects, and is then handed the new one.
    old_root: str = ""
    bridge: str = ""

    @classmethod
    def create(cls, fleet: str = "", rotations: int = 0) -> "Authority":
        key, own_name = keys.new_key(), f"fedge root {secrets.token_hex(4)}"
        fields = {NameOID.COMMON_NAME: own_name, **({NameOID.ORGANIZATION_NAME: fleet} if fleet else {})}
        name = x509.Name([x509.NameAttribute(oid, value) for oid, value in fields.items()])
        private = keys.load_key(key)
        return cls(key, _sign(_authority_certificate(name, private.public_key(), rotations), name, private))

    @classmethod
    def load(cls, state_dir: Path) -> "Authority":
        try:
            return cls(**tomllib.loads((state_dir / FILE_NAME).read_text()))
        except (ValueError, TypeError):
            raise BadInput(f"{state_dir / FILE_NAME} is damaged; restore a backup") from None

    @classmethod
    def load_if_sound(cls, state_dir: Path) -> "Authority | None":
        """None unless each root bears its own signature, and the key is the root's."""
        with suppress(*_UNSOUND):
            loaded = cls.load(state_dir)
            for root in map(keys.load_certificate, filter(None, (loaded.root, loaded.old_root))):
                root.verify_directly_issued_by(root)
            if loaded._private.public_key() == keys.load_certificate(loaded.root).public_key():
                return loaded
        return None

    def save(self, state_dir: Path) -> None:
        write_durably(state_dir / FILE_NAME, tomli_w.dumps(asdict(self), multiline_strings=True).encode())

    @property
    def roots(self) -> str:
        return self.root + self.old_root

    @cached_property
    def root_digest(self) -> str:
        return Blob.of(self.root.encode()).digest

    @cached_property
    def root_digests(self) -> dict[str, str]:
        """Of each root that is trusted, by the identifier of its key."""
        trusted = filter(None, (self.root, self.old_root))
        return {keys.key_id(keys.load_certificate(root)): Blob.of(root.encode()).digest for root in trusted}

    @property
    def fleet(self) -> str:
        """The name of the first root, which every later one repeats."""
        fields = {attribute.oid: str(attribute.value) for attribute in self._name}
        return fields.get(NameOID.ORGANIZATION_NAME, fields[NameOID.COMMON_NAME])

    @property
    def progress(self) -> tuple[int, datetime, bool]:
        """Within one fleet, it grows with each start and each end of a rotation. Version 0.1.0 did not count them."""
        root = keys.load_certificate(self.root)
        return root.serial_number >> keys.SERIAL_RANDOM_BITS, root.not_valid_before_utc, not self.old_root

    def is_of_old_root(self, subject: Subject) -> bool:
        """Only while a rotation is under way."""
        return self.root_digests.get(subject.root, self.root_digest) != self.root_digest

    def rotated(self) -> "Authority":
        new = Authority.create(self.fleet, self.progress[0] + 1)
        bridge = _authority_certificate(new._name, new._private.public_key())
        return replace(new, old_root=self.root, bridge=_sign(bridge, self._name, self._private))

    def without_old_root(self) -> "Authority":
        return Authority(self.key, self.root)

    def certify_member(
        self, name: str, role: str, member_id: str, generation: int, key: EllipticCurvePublicKey, seconds: float
    ) -> str:
        fields = {NameOID.COMMON_NAME: name, NameOID.ORGANIZATIONAL_UNIT_NAME: role, NameOID.SERIAL_NUMBER: member_id}
        subject = x509.Name([x509.NameAttribute(oid, value) for oid, value in fields.items()])
        return self._sign_leaf(_certificate(subject, key, seconds, generation), ExtendedKeyUsageOID.CLIENT_AUTH)

    def certify_server(self, hosts: Sequence[str], key: EllipticCurvePublicKey, seconds: float) -> str:
        """The coordinator's chain."""
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedge coordinator")])
        names = x509.SubjectAlternativeName(map(_general_name, hosts))
        builder = _certificate(subject, key, seconds).add_extension(names, critical=False)
        return self._sign_leaf(builder, ExtendedKeyUsageOID.SERVER_AUTH) + self.bridge

    def issued(self, certificate: x509.Certificate) -> bool:
        return keys.is_issued_by(certificate, self.roots)

    @cached_property
    def _private(self) -> EllipticCurvePrivateKey:
        return keys.load_key(self.key)

    @cached_property
    def _name(self) -> x509.Name:
        return keys.load_certificate(self.root).subject

    def _sign_leaf(self, builder: x509.CertificateBuilder, usage: x509.ObjectIdentifier) -> str:
        # One usage each, so that a member's certificate can never pose as the coordinator's.
        builder = builder.add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        builder = builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        return _sign(builder, self._name, self._private)


def _certificate(
    subject: x509.Name, key: EllipticCurvePublicKey, seconds: float, generation: int = 0
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        subject_name=subject,
        public_key=key,
        serial_number=generation << keys.SERIAL_RANDOM_BITS | secrets.randbits(keys.SERIAL_RANDOM_BITS) | 1,
        not_valid_before=now - timedelta(seconds=BACKDATE_SECONDS),
        not_valid_after=now + timedelta(seconds=seconds),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _authority_certificate(name: x509.Name, key: EllipticCurvePublicKey, rotations: int = 0) -> x509.CertificateBuilder:
    unused = "digital_signature content_commitment key_encipherment data_encipherment key_agreement"
    usages: dict[str, Any] = dict.fromkeys([*unused.split(), "encipher_only", "decipher_only"], False)
    return (
        _certificate(name, key, _ROOT_SECONDS, rotations)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.KeyUsage(key_cert_sign=True, crl_sign=True, **usages), critical=True)
    )


def _sign(builder: x509.CertificateBuilder, issuer: x509.Name, key: EllipticCurvePrivateKey) -> str:
    identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    signed = builder.issuer_name(issuer).add_extension(identifier, critical=False).sign(key, hashes.SHA256())
    return signed.public_bytes(keys.PEM).decode()


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
