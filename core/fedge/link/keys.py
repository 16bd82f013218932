"""Keys and certificates, as PEM text. Keys are P-256, the one curve that gRPC's TLS takes everywhere."""

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from fedge.link.identity import BACKDATE_SECONDS, Subject

PEM = serialization.Encoding.PEM
SIGNATURE = ec.ECDSA(hashes.SHA256())
# A serial number is the count of renewals, then this many random bits.
SERIAL_RANDOM_BITS = 96


def subject_of(certificate_pem: str) -> Subject:
    certificate = load_certificate(certificate_pem)
    fields = {attribute.oid: str(attribute.value) for attribute in certificate.subject}
    signer = certificate.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier)
    return Subject(
        fields[NameOID.COMMON_NAME],
        fields[NameOID.ORGANIZATIONAL_UNIT_NAME],
        fields[NameOID.SERIAL_NUMBER],
        certificate.serial_number >> SERIAL_RANDOM_BITS,
        certificate.not_valid_before_utc.timestamp() + BACKDATE_SECONDS,
        certificate.not_valid_after_utc.timestamp(),
        key_id(certificate),
        (signer.value.key_identifier or b"").hex(),
    )


def key_id(certificate: x509.Certificate) -> str:
    return certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier).value.digest.hex()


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


def is_issued_by(certificate: x509.Certificate, roots: str) -> bool:
    """Whether one of the roots signed it, whatever its dates."""
    for root in load_certificates(roots):
        try:
            certificate.verify_directly_issued_by(root)
            return True
        except (ValueError, TypeError, InvalidSignature):
            continue
    return False


def signing_request(key: str) -> str:
    builder = x509.CertificateSigningRequestBuilder(x509.Name([]))
    return builder.sign(load_key(key), hashes.SHA256()).public_bytes(PEM).decode()
