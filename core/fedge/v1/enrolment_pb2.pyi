from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Token(_message.Message):
    __slots__ = ("addresses", "roots", "secret")
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    ROOTS_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    roots: _containers.RepeatedScalarFieldContainer[bytes]
    secret: bytes
    def __init__(self, addresses: _Optional[_Iterable[str]] = ..., roots: _Optional[_Iterable[bytes]] = ..., secret: _Optional[bytes] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("secret", "name", "signing_request", "as_agent")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIGNING_REQUEST_FIELD_NUMBER: _ClassVar[int]
    AS_AGENT_FIELD_NUMBER: _ClassVar[int]
    secret: bytes
    name: str
    signing_request: str
    as_agent: bool
    def __init__(self, secret: _Optional[bytes] = ..., name: _Optional[str] = ..., signing_request: _Optional[str] = ..., as_agent: bool = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("certificate", "signing_request", "signature")
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    SIGNING_REQUEST_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    certificate: str
    signing_request: str
    signature: bytes
    def __init__(self, certificate: _Optional[str] = ..., signing_request: _Optional[str] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Certificate(_message.Message):
    __slots__ = ("certificate", "roots")
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    ROOTS_FIELD_NUMBER: _ClassVar[int]
    certificate: str
    roots: str
    def __init__(self, certificate: _Optional[str] = ..., roots: _Optional[str] = ...) -> None: ...
