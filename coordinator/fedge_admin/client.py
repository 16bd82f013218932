"""Calls to the coordinator's admin service, with errors in the user's terms."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
from grpc import StatusCode

from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.files import replacing
from fedge.link.channel import client_options, credentials, watchful_options
from fedge.link.finding import Found, reach_coordinator
from fedge.link.identity import Identity
from fedge.link.obstacles import Obstacle, Unreachable
from fedge.v1 import admin_pb2 as pb
from fedge.v1.admin_pb2_grpc import AdminServiceStub

ENDED = ("completed", "failed", "aborted")
_CALL_SECONDS = 120
_START_SECONDS = 10


class Client:
    def __init__(self, profile: Path) -> None:
        if not profile.exists():
            raise BadInput(
                f"there is no profile at {profile}; set FEDGE_PROFILE to the coordinator's admin.toml, "
                "or run `fedge login TOKEN`"
            )
        self._profile, self.identity = profile, Identity.load(profile)
        self._stubs: dict[bool, AdminServiceStub] = {}

    def call(self, method: str, **fields: Any) -> Any:
        """The JSON reply of a unary call, whose request has these fields."""
        request = getattr(pb, pb.DESCRIPTOR.services_by_name["AdminService"].methods_by_name[method].input_type.name)
        # A promotion exports the model first, which takes as long as the model is large.
        timeout = None if method == "PromoteModel" else _CALL_SECONDS
        with self._connected() as stub:
            return json.loads(getattr(stub, method)(request(**fields), timeout=timeout).json)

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

        with self._connected() as stub:
            return dict(json.loads(stub.SubmitJob(pieces()).json))

    def watch(self, job: str) -> Iterator[dict[str, Any]]:
        """The whole job each time that it changes, until it ends. A restart or a takeover is sat out."""
        view: dict[str, Any] = {}
        while view.get("state") not in ENDED:
            try:
                rounds: list[Any] = []
                with self._connected(is_watching=True) as stub:
                    for document in stub.WatchJob(pb.JobRequest(job=view.get("id", job))):
                        change = json.loads(document.json)
                        rounds += change["rounds"]
                        yield (view := {**change, "rounds": rounds})
            except Unreachable as error:
                if not view:
                    raise
                yield (view := {**view, "state": "waiting", "reason": f"{error} Trying again."})
                time.sleep(1)

    def export(self, job: str, file_format: str, which_round: str, target: Path) -> dict[str, Any]:
        with replacing(target, 0o666) as file, self._connected() as stub:
            pieces = stub.ExportModel(pb.ExportRequest(job=job, format=file_format, round=which_round))
            about = json.loads(next(pieces).about.json)
            for piece in pieces:
                file.write(piece.chunk.data)
            return {**about, "file": str(target), "bytes": file.tell()}

    def renew(self) -> None:
        from fedge.link import enrol

        self.identity = enrol.renew(self.identity, self._profile)

    @contextmanager
    def _connected(self, is_watching: bool = False) -> Iterator[AdminServiceStub]:
        if time.time() > self.identity.subject.renew_at:
            self._stubs = {}
        stub = self._stubs[is_watching] = self._stubs.get(is_watching) or self._connect(is_watching)
        try:
            yield stub
        except grpc.RpcError as error:
            if error.code() in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED, StatusCode.UNAUTHENTICATED):
                self._stubs = {}
                raise Unreachable(Obstacle.CONNECTION_LOST, "the connection to the coordinator was lost.") from None
            kind = BadInput if error.code() in (StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND) else FedgeError
            raise kind(error.details()) from None

    def _connect(self, is_watching: bool) -> AdminServiceStub:
        # Another command may have renewed it since this one began.
        self.identity = Identity.load(self._profile)
        self._renew_if_due()
        identity, options = self.identity, watchful_options if is_watching else client_options
        found = reach_coordinator(identity.addresses, credentials(identity), identity.roots, options)
        if isinstance(found, Found):
            self._learn(found)
            return AdminServiceStub(found.channel)
        refused = f"the coordinator refuses the certificate in {self._profile}; try `fedge renew`, or log in again."
        raise found or Unreachable(Obstacle.TLS, refused)

    def _learn(self, found: Found) -> None:
        if self.identity.following(found.addresses, found.address) is not self.identity:
            # The profile may be read-only, or have been renewed meanwhile.
            with suppress(OSError):
                Identity.load(self._profile).following(found.addresses, found.address).save(self._profile)

    def _renew_if_due(self) -> None:
        if time.time() < self.identity.subject.renew_at:
            return
        try:
            self.renew()
        except (FedgeError, OSError) as error:
            if time.time() > self.identity.subject.expires:
                raise Unreachable(
                    Obstacle.TLS, f"the certificate in {self._profile} has expired, and renewing failed: {error}"
                ) from None
            print(f"warning: cannot renew the certificate in {self._profile}: {error}", file=sys.stderr)
