"""Why a coordinator turns a certificate away, for programs."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

import grpc

from fedge.errors import BadInput, FedgeError

# In the trailer of a call that failed.
REFUSAL_KEY = "fedge-refusal"


class Refusal(StrEnum):
    REVOKED = "revoked"
    # Revoked, and the device is to free its disk.
    DELETED = "deleted"
    # Another copy of the identity counts, or has a newer certificate.
    SUPERSEDED = "superseded"
    RETIRED_ROOT = "retired_root"
    EXPIRED = "expired"


def refusal_in(trailer: Iterable[Any] | None) -> Refusal | None:
    codes = [value for key, value in trailer or () if key == REFUSAL_KEY]
    return next((refusal for refusal in Refusal if refusal in codes), None)


def error_of(failed: grpc.RpcError) -> FedgeError:
    """What the coordinator said of a blocking call, with the code of any refusal."""
    is_bad_input = failed.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
    error = (BadInput if is_bad_input else FedgeError)(failed.details())
    error.code = refusal_in(failed.trailing_metadata()) or error.code
    return error
