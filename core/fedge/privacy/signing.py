"""Ties a sum's fresh keys to enrolled identities."""

from functools import lru_cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from fedge.errors import FedgeError
from fedge.link import keys
from fedge.link.identity import Identity
from fedge.v1.masking_pb2 import Keys


def sign(offer: Keys, name: str, identity: Identity) -> None:
    offer.certificate = identity.certificate
    offer.signature = keys.load_key(identity.key).sign(_statement(offer, name), keys.SIGNATURE)


def verify(offer: Keys, name: str, agent: str, roots: str) -> None:
    try:
        _key_of(agent, offer.certificate, roots).verify(offer.signature, _statement(offer, name), keys.SIGNATURE)
    except (InvalidSignature, ValueError, KeyError, x509.ExtensionNotFound):
        raise FedgeError(f"the keys said to be from {agent[:80]} are not signed by that enrolled agent") from None


def _statement(offer: Keys, name: str) -> bytes:
    # The prefix keeps it from passing for anything else that an identity signs.
    return " ".join(
        ["fedge masking keys", name, offer.sealing.hex(), offer.masking.hex(), offer.seed_digest.hex()]
    ).encode()


@lru_cache(256)
def _key_of(agent: str, certificate_pem: str, roots: str) -> EllipticCurvePublicKey:
    """Dates are left to the coordinator, which checks them on every call: a device's clock may be wrong."""
    subject, certificate = keys.subject_of(certificate_pem), keys.load_certificate(certificate_pem)
    key = certificate.public_key()
    is_that_agent = (subject.name, subject.role) == (agent, "agent")
    if not (is_that_agent and keys.is_issued_by(certificate, roots) and isinstance(key, EllipticCurvePublicKey)):
        raise ValueError
    return key
