"""The caller's side of joining and renewing. These calls block."""

import random
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import grpc

from fedge.errors import FedgeError
from fedge.files import write_durably
from fedge.link import keys
from fedge.link.address import enrolment_address
from fedge.link.channel import client_options, credentials
from fedge.link.finding import Found, find_coordinator, reach_coordinator
from fedge.link.identity import Identity
from fedge.link.refusals import error_of
from fedge.link.token import decode_token
from fedge.v1.enrolment_pb2 import Certificate, JoinRequest, RenewRequest
from fedge.v1.enrolment_pb2_grpc import EnrolmentServiceStub

_CALL_SECONDS = 20
_BUSY_TRIES = 8


def join(
    token: str, name: str, path: Path, *, as_agent: bool, addresses: Sequence[str] = (), proxy: str | None = None
) -> Identity:
    """Make a key, have it certified, and save the identity in `path`."""
    token_addresses, roots, secret = decode_token(token)
    addresses = list(addresses) or token_addresses
    # Saved before it is sent: if the reply is lost, the same key may ask again with the spent token.
    pending = path.with_name(path.name + ".pending")
    if not pending.exists():
        write_durably(pending, keys.new_key().encode())
    key = pending.read_text()
    request = JoinRequest(secret=secret, name=name, signing_request=keys.signing_request(key), as_agent=as_agent)
    reply = _call(request, addresses, roots, None, proxy)
    identity = Identity(addresses, reply.roots, reply.certificate, key, keys.subject_of(reply.certificate))
    identity.save(path)
    pending.unlink()
    return identity


def renew(identity: Identity, path: Path, addresses: Sequence[str] = (), proxy: str | None = None) -> Identity:
    """Replace the identity in `path` with one that has a new key. Hold `Identity.locked` meanwhile."""
    key = keys.new_key()
    signing_request = keys.signing_request(key)
    signature = keys.load_key(identity.key).sign(signing_request.encode(), keys.SIGNATURE)
    request = RenewRequest(certificate=identity.certificate, signing_request=signing_request, signature=signature)
    reply = _call(request, addresses or identity.addresses, identity.roots, identity, proxy)
    renewed = Identity(identity.addresses, reply.roots, reply.certificate, key, keys.subject_of(reply.certificate))
    renewed.save(path)
    return renewed


def _call(
    request: JoinRequest | RenewRequest,
    addresses: Sequence[str],
    roots: str,
    identity: Identity | None,
    proxy: str | None,
) -> Certificate:
    options = partial(client_options, proxy=proxy)
    # A valid certificate renews on the main port, so the enrolment port may be closed between enrolments.
    found = find_coordinator(addresses, credentials(identity), options, seconds=_CALL_SECONDS) if identity else None
    open_to_all = list(map(enrolment_address, addresses)), grpc.ssl_channel_credentials(roots.encode())
    reached = found or reach_coordinator(*open_to_all, roots, options, proxy)
    if isinstance(reached, Found):
        with reached.channel as channel:
            if reply := _ask(EnrolmentServiceStub(channel), request):
                return reply
    elif reached:
        raise reached
    raise FedgeError("the coordinator did not answer; run this again")


def _ask(stub: EnrolmentServiceStub, request: JoinRequest | RenewRequest) -> Certificate | None:
    """None if the coordinator cannot be reached this way."""
    method = stub.Join if isinstance(request, JoinRequest) else stub.Renew
    for tries in range(_BUSY_TRIES):
        try:
            reply: Certificate = method(request, timeout=_CALL_SECONDS)
            return reply
        except grpc.RpcError as error:
            if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                return None
            if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise error_of(error) from None
            time.sleep(random.uniform(0.1, 0.25 * 2**tries))
    raise FedgeError("the coordinator is limiting enrolments from this address; try again in a minute")
