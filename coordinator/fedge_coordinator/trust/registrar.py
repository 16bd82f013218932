"""Issues members' certificates and decides whether one still counts."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedge.errors import BadInput, FedgeError
from fedge.files import version_of
from fedge.link import keys
from fedge.link.identity import Identity, Subject
from fedge.link.refusals import Refusal
from fedge.settings import schema
from fedge.text import check_name, duration, suggest
from fedge_coordinator import config
from fedge_coordinator.store.members import AGENT, Member, MemberStore, Refused, new_member
from fedge_coordinator.trust import authority
from fedge_coordinator.trust.open_calls import OpenCalls
from fedge_coordinator.trust.refusals import TurnedAway, how_to_enrol

log = logging.getLogger(__name__)


class Registrar:
    """The methods up to `adopt` are for the event loop. That one, and those after it, block."""

    def __init__(self, state_dir: Path, store: MemberStore) -> None:
        self._state_dir, self.store = state_dir, store
        self._files = [state_dir / name for name in (config.FILE_NAME, authority.FILE_NAME)]
        self._file_versions: object = None
        self.config = schema.load(config.Config, state_dir / config.FILE_NAME)
        self.authority = authority.Authority.load(state_dir)
        self.on_reload: Callable[[], None] = lambda: None
        self.open_calls = OpenCalls(self.ban_of)
        # gRPC has no revocation lists, so every call is checked against this.
        self._members = {member.id: member for member in store.all()}
        # By member: generations before this one were not renewed, but replaced, as by `recover-admin`.
        self._replaced_before: dict[str, int] = {}
        # Or a row that was read earlier could overwrite one that was read later.
        self._one_change = threading.RLock()

    def follow_files(self, even_if_unchanged: bool = False) -> None:
        """`add-host` and `rotate-ca` only write files; this is how they reach a running coordinator."""
        before, self._file_versions = self._file_versions, list(map(version_of, self._files))
        if before == self._file_versions and not even_if_unchanged:
            return
        try:
            self.authority = authority.Authority.load(self._state_dir)
            self.config = schema.load(config.Config, self._state_dir / config.FILE_NAME)
        except (FedgeError, OSError) as error:
            log.error("keeping the settings as they were: %s", error)
        self.on_reload()
        self.open_calls.cut_refused()

    def knows(self, subject: Subject) -> bool:
        return subject.id in self._members

    def is_up_to_date_on(self, subject: Subject) -> bool:
        member = self._members.get(subject.id)
        # `recover-admin` writes to the store behind this process's back.
        return member is not None and member.role != "admin" and not member.has_yet_to_use(subject)

    def ban_of(self, subject: Subject) -> TurnedAway | None:
        """What ends even a call that is open. A member's own renewal does not."""
        member = self._members.get(subject.id)
        if member and member.revoked:
            return TurnedAway(Refusal.DELETED if member.deleted else Refusal.REVOKED, subject)
        if subject.root and subject.root not in self.authority.root_digests:
            return TurnedAway(Refusal.RETIRED_ROOT, subject)
        if subject.generation < self._replaced_before.get(subject.id, 0):
            return TurnedAway(Refusal.SUPERSEDED, subject)
        return None

    def check(self, subject: Subject) -> None:
        """Whether it may begin a call."""
        # A deposed leader knows of no later revocation, and its orders are stale.
        self.store.database.check_leading()
        self._check_not_replaced(subject)
        if subject.expires < time.time():
            raise TurnedAway(Refusal.EXPIRED, subject)

    def adopt(self, subject: Subject) -> Member:
        """The holder of a certificate of ours. After a restore, an agent may have joined since the backup was made."""
        with self._one_change:
            if member := self.store.get(subject.id):
                return self._remember(member)
            if subject.role != AGENT:
                why = "as after a restore of a backup from before that login"
                raise Refused(f"this coordinator does not know {subject.name}, {why}; {how_to_enrol(subject)}")
            member = Member(subject.id, subject.name, subject.role, subject.issued, expires=subject.expires)
            return self._remember(self.store.add(member, subject.name, "rejoin after restore"))

    def take_into_use(self, subject: Subject) -> None:
        """From now on, none of this member's other certificates counts."""
        with self._one_change:
            member = self.adopt(subject)
            if member.has_yet_to_use(subject) and (root := self.authority.root_digests.get(subject.root)):
                self._remember(self.store.take_into_use(subject, root))

    def join(self, secret: bytes, name: str, signing_request: str, as_agent: bool) -> str:
        key = _requested_key(signing_request)
        encoded = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
        return self._certify(self.store.join(secret, check_name(name), encoded, as_agent), key, 0)

    def renew(self, certificate: str, signing_request: str, signature: bytes) -> str:
        """The certificate shown goes on working until its successor is used, in case this reply is lost."""
        subject = self._prove_holder(certificate, signing_request, signature)
        member = self.adopt(subject)
        self._check_not_replaced(subject)
        if subject.expires + (window := self.config.renewal_window) < time.time():
            raise Refused(f"the certificate expired over {duration(window)} ago; {how_to_enrol(subject)}")
        self.take_into_use(subject)
        self._check_not_replaced(subject)
        return self._certify(member, _requested_key(signing_request), subject.generation + 1)

    def make_admin(self, name: str, who: str) -> Identity:
        """For whoever can read the state folder. An admin of that name gets a new key, and older ones stop working."""
        member = next((m for m in self.store.all() if m.name == name and not m.revoked and m.role == "admin"), None)
        generation = 0
        if member:
            self.store.note(who, "recover admin", name)
            # Counted in minutes, it is ahead even of the renewals that a restore has forgotten.
            generation = max(member.oldest_generation + 2, int(time.time() / 60))
        member = member or self.store.add(new_member(check_name(name), "admin"), who, "make admin")
        key = keys.new_key()
        certificate = self._certify(member, keys.load_key(key).public_key(), generation)
        self.take_into_use(subject := keys.subject_of(certificate))
        return Identity(self.config.addresses, self.authority.roots, certificate, key, subject)

    def revoke(self, name: str, is_agent: bool, who: str) -> Member:
        with self._one_change:
            member = self._find(name, is_agent)
            if not member.revoked:
                self.store.revoke(member, who)
            return self._remember(replace(member, revoked=member.revoked or time.time()))

    def delete_agent(self, name: str, who: str) -> Member:
        with self._one_change:
            newest = self._find(name, is_agent=True)
            for member in self.store.delete_agent(name, who):
                self._remember(member)
            return newest

    def _find(self, name: str, is_agent: bool) -> Member:
        members = self.store.listed(is_agent)
        if name not in members:
            raise BadInput(f"there is no {'agent' if is_agent else 'person'} {name!r}; {suggest(name, members)}")
        return members[name]

    def _remember(self, member: Member) -> Member:
        before = self._members.get(member.id, member)
        # A renewal is one step.
        if member.oldest_generation > before.oldest_generation + 1:
            self._replaced_before[member.id] = member.oldest_generation
        self._members[member.id] = member
        return member

    def _check_not_replaced(self, subject: Subject) -> None:
        if ban := self.ban_of(subject):
            raise ban
        if subject.id in self._members and self._members[subject.id].has_superseded(subject):
            raise TurnedAway(Refusal.SUPERSEDED, subject)

    def _certify(self, member: Member, key: ec.EllipticCurvePublicKey, generation: int) -> str:
        issuer, seconds = self.authority, self.config.certificate_lifetime
        self.store.change([{"member": member.id, "expires": time.time() + seconds, "root": issuer.root_digest}])
        return issuer.certify_member(member.name, member.role, member.id, generation, key, seconds)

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
