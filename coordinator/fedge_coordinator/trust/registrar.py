"""Issues members' certificates and decides whether one still counts. All but `check` and `knows` block."""

import time
from dataclasses import replace
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedge.errors import BadInput
from fedge.link import keys
from fedge.link.identity import Identity, Subject
from fedge.settings import schema
from fedge.text import check_name, duration, suggest, timestamp
from fedge_coordinator import config
from fedge_coordinator.store.members import AGENT, Member, MemberStore, Refused, new_member
from fedge_coordinator.trust.authority import Authority


class Expired(Refused):
    """The certificate can be renewed."""


class Registrar:
    def __init__(self, state_dir: Path, store: MemberStore) -> None:
        self._state_dir, self.store = state_dir, store
        self.reload()
        # gRPC has no revocation lists, so every call is checked against this.
        self._is_revoked = {member.id: bool(member.revoked) for member in store.all()}

    def reload(self) -> None:
        loaded = schema.load(config.Config, self._state_dir / config.FILE_NAME), Authority.load(self._state_dir)
        self.config, self.authority = loaded

    def knows(self, subject: Subject) -> bool:
        return subject.id in self._is_revoked

    def check(self, subject: Subject) -> None:
        # A deposed leader knows of no later revocation, and its orders are stale.
        self.store.database.check_leading()
        if self._is_revoked.get(subject.id):
            raise Refused(f"{subject.name} has been revoked; it needs a new token to join again")
        if subject.expires < time.time():
            raise Expired(f"the certificate of {subject.name} expired at {timestamp(subject.expires)}")

    def adopt(self, subject: Subject) -> Member:
        """The holder of a certificate of ours. After a restore, it may have joined since the backup was made."""
        member = self.store.get(subject.id) or self.store.add(
            Member(subject.id, subject.name, subject.role, subject.issued, expires=subject.expires),
            subject.name,
            "rejoin after restore",
        )
        self._is_revoked.setdefault(member.id, bool(member.revoked))
        return member

    def join(self, secret: bytes, name: str, signing_request: str, as_agent: bool) -> str:
        key = _requested_key(signing_request)
        encoded = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
        return self._certify(self.store.join(secret, check_name(name), encoded, as_agent), key, 0)

    def renew(self, certificate: str, signing_request: str, signature: bytes) -> str:
        subject = self._prove_holder(certificate, signing_request, signature)
        member = self.adopt(subject)
        again = "enrol again with a new token (a lost admin: `fedge-coordinator recover-admin`)"
        if member.revoked:
            raise Refused(f"{subject.name} has been revoked; {again}")
        if subject.expires + self.config.renewal_window < time.time():
            raise Refused(f"the certificate expired over {duration(self.config.renewal_window)} ago; {again}")
        if subject.generation < member.oldest_generation:
            raise Refused(f"another copy of {subject.name}'s identity has renewed since this one; {again}")
        # The certificate shown stays renewable, in case this reply is lost. Those before it do not.
        member = replace(member, oldest_generation=subject.generation)
        return self._certify(member, _requested_key(signing_request), subject.generation + 1)

    def make_admin(self, name: str, who: str) -> Identity:
        """For whoever can read the state folder. An admin of that name gets a new key, and older ones stop renewing."""
        member = next((m for m in self.store.all() if m.name == name and not m.revoked and m.role == "admin"), None)
        if member:
            self.store.note(who, "recover admin", name)
        member = member or self.store.add(new_member(check_name(name), "admin"), who, "make admin")
        key, generation = keys.new_key(), member.oldest_generation + 2
        certificate = self._certify(
            replace(member, oldest_generation=generation), keys.load_key(key).public_key(), generation
        )
        return Identity(self.config.addresses, self.authority.roots, certificate, key, keys.subject_of(certificate))

    def revoke(self, name: str, is_agent: bool, who: str) -> Member:
        members = {member.name: member for member in self.store.all() if (member.role == AGENT) == is_agent}
        if name not in members:
            raise BadInput(f"there is no {'agent' if is_agent else 'person'} {name!r}; {suggest(name, members)}")
        if not members[name].revoked:
            self.store.revoke(members[name], who)
        self._is_revoked[members[name].id] = True
        return members[name]

    def _certify(self, member: Member, key: ec.EllipticCurvePublicKey, generation: int) -> str:
        authority, seconds = self.authority, self.config.certificate_lifetime
        issued = {"expires": time.time() + seconds, "root": authority.root_digest}
        self.store.change([{"member": member.id, "oldest_generation": member.oldest_generation, **issued}])
        self._is_revoked.setdefault(member.id, False)
        return authority.certify_member(member.name, member.role, member.id, generation, key, seconds)

    def _prove_holder(self, certificate_pem: str, signing_request: str, signature: bytes) -> Subject:
        try:
            certificate = keys.load_certificate(certificate_pem)
            key = certificate.public_key()
            if self.authority.issued(certificate) and isinstance(key, ec.EllipticCurvePublicKey):
                key.verify(signature, signing_request.encode(), keys.SIGNATURE)
                return keys.subject_of(certificate_pem)
        except (ValueError, KeyError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
            pass
        raise Refused("this certificate and key are not of this fleet, or of a retired root; enrol with a new token")


def _requested_key(signing_request: str) -> ec.EllipticCurvePublicKey:
    try:
        request = x509.load_pem_x509_csr(signing_request.encode())
        key = request.public_key()
        is_p256 = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)
        if is_p256 and request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey):
            return key
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        pass
    raise BadInput("the signing request is not a valid one for a P-256 key")
