"""Calls to the coordinator's admin service, with errors in the user's terms."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import grpc
from grpc import StatusCode

from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.files import replacing
from fedge.link.channel import client_options, credentials, watchful_options
from fedge.link.finding import Found, reach_coordinator
from fedge.link.identity import Identity
from fedge.link.obstacles import Obstacle, Unreachable
from fedge.link.refusals import Refusal, error_of
from fedge.v1 import admin_pb2 as pb
from fedge.v1.admin_pb2_grpc import AdminServiceStub

ENDED = ("completed", "failed", "aborted")
_CALL_SECONDS = 120
_START_SECONDS = 10
# What a newer certificate mends.
_OUTDATED = (Refusal.SUPERSEDED, Refusal.RETIRED_ROOT, Refusal.EXPIRED)

T = TypeVar("T")


class _RenewedMeanwhile(Exception):
    """The call was refused, and another command has since put a newer certificate in the profile."""


class Client:
    def __init__(self, profile: Path) -> None:
        if not profile.exists():
            raise BadInput(
                f"there is no profile at {profile}; set FEDGE_PROFILE to the coordinator's admin.toml, "
                "or run `fedge login TOKEN`"
            )
        self._profile, self.identity = profile, Identity.load(profile)
        # Each with the certificate that it shows.
        self._stubs: dict[bool, tuple[AdminServiceStub, str]] = {}

    def call(self, method: str, **fields: Any) -> Any:
        """The JSON reply of a unary call, whose request has these fields."""
        request = getattr(pb, pb.DESCRIPTOR.services_by_name["AdminService"].methods_by_name[method].input_type.name)
        # A promotion exports the model first, which takes as long as the model is large.
        timeout = None if method == "PromoteModel" else _CALL_SECONDS
        return json.loads(self._carry_out(lambda stub: getattr(stub, method)(request(**fields), timeout=timeout)).json)

    def await_start(self) -> None:
        """Give a coordinator that was started a moment ago the time to open its port."""
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                with self._connected():
                    return
            except Unreachable as error:
                if error.code != Obstacle.CONNECTION_REFUSED or time.monotonic() > deadline:
                    raise
                time.sleep(0.3)

    def submit(self, bundle: Blob, weights: Path | None) -> dict[str, Any]:
        def pieces() -> Iterator[pb.SubmitPiece]:
            yield from (pb.SubmitPiece(bundle=chunk) for chunk in bundle.chunks())
            if weights:
                unhashed = Blob("", weights.stat().st_size, weights)
                yield from (pb.SubmitPiece(weights=chunk) for chunk in unhashed.chunks())

        return dict(json.loads(self._carry_out(lambda stub: stub.SubmitJob(pieces())).json))

    def watch(self, job: str) -> Iterator[dict[str, Any]]:
        """The whole job each time that it changes, until it ends. A restart or a takeover is sat out."""
        view: dict[str, Any] = {}
        while view.get("state") not in ENDED:
            try:
                rounds: list[Any] = []
                with self._connected(is_watching=True) as stub:
                    for document in stub.WatchJob(pb.JobRequest(job=view.get("id", job))):
                        change = json.loads(document.json)
                        # A job may go back to an earlier round.
                        kept = change["rounds"][0]["round"] - 1 if change["rounds"] else change["round"]
                        rounds[kept:] = change["rounds"]
                        yield (view := {**change, "rounds": rounds})
            except _RenewedMeanwhile:
                continue
            except Unreachable as error:
                if not view:
                    raise
                yield (view := {**view, "state": "waiting", "reason": f"{error} Trying again."})
                time.sleep(1)

    def export(self, job: str, file_format: str, which_round: str, target: Path) -> dict[str, Any]:
        def receive(stub: AdminServiceStub) -> dict[str, Any]:
            with replacing(target, 0o666) as file:
                pieces = stub.ExportModel(pb.ExportRequest(job=job, format=file_format, round=which_round))
                about = json.loads(next(pieces).about.json)
                for piece in pieces:
                    file.write(piece.chunk.data)
                return {**about, "file": str(target), "bytes": file.tell()}

        return self._carry_out(receive)

    def renew(self, only_if_due: bool = False) -> None:
        from fedge.link import enrol

        self._stubs = {}
        with Identity.locked(self._profile) as self.identity:
            if self._is_due() or not only_if_due:
                self.identity = enrol.renew(self.identity, self._profile)

    def _carry_out(self, call: Callable[[AdminServiceStub], T]) -> T:
        while True:
            with suppress(_RenewedMeanwhile), self._connected() as stub:
                return call(stub)

    @contextmanager
    def _connected(self, is_watching: bool = False) -> Iterator[AdminServiceStub]:
        if self._is_due():
            self._stubs = {}
        connection = self._stubs.get(is_watching) or self._connect(is_watching)
        stub, certificate = self._stubs[is_watching] = connection
        try:
            yield stub
        except grpc.RpcError as failed:
            error = error_of(failed)
            is_lost = failed.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED) or error.code == Refusal.EXPIRED
            if is_lost or error.code in _OUTDATED:
                self._stubs = {}
            if error.code in _OUTDATED and Identity.load(self._profile).certificate != certificate:
                raise _RenewedMeanwhile from None
            if is_lost:
                raise Unreachable(Obstacle.CONNECTION_LOST, "the connection to the coordinator was lost.") from None
            raise error from None

    def _connect(self, is_watching: bool) -> tuple[AdminServiceStub, str]:
        # Another command may have renewed it since this one began.
        self.identity = Identity.load(self._profile)
        self._renew_if_due()
        identity, options = self.identity, watchful_options if is_watching else client_options
        found = reach_coordinator(identity.addresses, credentials(identity), identity.roots, options)
        if isinstance(found, Found):
            self._learn(found)
            return AdminServiceStub(found.channel), identity.certificate
        refused = f"the coordinator refuses the certificate in {self._profile}; try `fedge renew`, or log in again."
        raise found or Unreachable(Obstacle.TLS, refused)

    def _learn(self, found: Found) -> None:
        if self.identity.following(found.addresses, found.address) is not self.identity:
            # The profile may be read-only, or have been renewed meanwhile.
            with suppress(OSError), Identity.locked(self._profile) as saved:
                saved.following(found.addresses, found.address).save(self._profile)

    def _is_due(self) -> bool:
        return time.time() > self.identity.subject.renew_at

    def _renew_if_due(self) -> None:
        if not self._is_due():
            return
        try:
            self.renew(only_if_due=True)
        except (FedgeError, OSError) as error:
            if time.time() > self.identity.subject.expires:
                raise Unreachable(
                    Obstacle.TLS, f"the certificate in {self._profile} has expired, and renewing failed: {error}"
                ) from None
            print(f"warning: cannot renew the certificate in {self._profile}: {error}", file=sys.stderr)
