"""Why a certificate of ours no longer counts, and what its holder can do."""

from fedge.link.identity import Subject
from fedge.link.refusals import Refusal
from fedge.text import timestamp
from fedge_coordinator.store.members import AGENT, Refused


class TurnedAway(Refused):
    code: Refusal

    def __init__(self, code: Refusal, subject: Subject) -> None:
        super().__init__(_words(code, subject))
        self.code, self.subject = code, subject

    @property
    def shows_a_clash(self) -> bool:
        return self.code == Refusal.SUPERSEDED and self.subject.role == AGENT


def how_to_enrol(subject: Subject) -> str:
    if subject.role == AGENT:
        return "it needs a new token to join again: `fedge-agent join TOKEN --replace`"
    for_an_admin = " (a lost admin: `fedge-coordinator recover-admin`)" if subject.role == "admin" else ""
    return f"log in with a new token: `fedge login TOKEN --replace`{for_an_admin}"


def _words(code: Refusal, subject: Subject) -> str:
    name, again = subject.name, how_to_enrol(subject)
    match code:
        case Refusal.REVOKED:
            return f"{name} has been revoked; {again}"
        case Refusal.DELETED:
            return f"{name} has been deleted; {again}"
        case Refusal.RETIRED_ROOT:
            return f"the certificate of {name} is of a retired root; {again}"
        case Refusal.EXPIRED:
            return f"the certificate of {name} expired at {timestamp(subject.expires)}"
        case Refusal.SUPERSEDED if subject.role == AGENT:
            return (
                f"two devices have the identity of {name}, and another copy is the one that counts. Give this device "
                "its own: stop its agent, and run `fedge-agent join TOKEN --replace --name NAME` with a new token"
            )
        case Refusal.SUPERSEDED:
            return f"another copy of {name}'s profile has a newer certificate. Use that one, or {again}"
