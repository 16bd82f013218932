"""Keys and certificates, as PEM text. Keys are P-256, the one curve that gRPC's TLS takes everywhere."""

from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

PEM = serialization.Encoding.PEM
SIGNATURE = ec.ECDSA(hashes.SHA256())
# Certificates start this long before they are issued, so that a clock that is a little behind accepts them.
BACKDATE_SECONDS = 300
# A serial number is the count of renewals, then this many random bits.
SERIAL_RANDOM_BITS = 96


@dataclass(frozen=True, slots=True)
class Subject:
    """Who a certificate speaks for. `id` tells apart two enrolments under one name."""

    name: str
    role: str
    id: str
    generation: int
    issued: float
    expires: float

    @classmethod
    def of(cls, certificate_pem: str) -> "Subject":
        certificate = load_certificate(certificate_pem)
        fields = {attribute.oid: str(attribute.value) for attribute in certificate.subject}
        return cls(
            fields[NameOID.COMMON_NAME],
            fields[NameOID.ORGANIZATIONAL_UNIT_NAME],
            fields[NameOID.SERIAL_NUMBER],
            certificate.serial_number >> SERIAL_RANDOM_BITS,
            certificate.not_valid_before_utc.timestamp() + BACKDATE_SECONDS,
            certificate.not_valid_after_utc.timestamp(),
        )

    @property
    def renew_at(self) -> float:
        """Two thirds through its life, less up to 5%, so that a batch enrolled together spreads out."""
        jitter = int(self.id[:2], 16) / 255 * 0.05
        return self.issued + (self.expires - self.issued) * (2 / 3 - jitter)


def new_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()).decode()


def load_key(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the key is not an elliptic-curve key")
    return key


def load_certificate(pem: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(pem.encode())


def load_certificates(pem: str) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates(pem.encode())


def signing_request(key: str) -> str:
    builder = x509.CertificateSigningRequestBuilder(x509.Name([]))
    return builder.sign(load_key(key), hashes.SHA256()).public_bytes(PEM).decode()
