from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Keys(_message.Message):
    __slots__ = ("sealing", "masking", "seed_digest", "signature", "certificate")
    SEALING_FIELD_NUMBER: _ClassVar[int]
    MASKING_FIELD_NUMBER: _ClassVar[int]
    SEED_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    sealing: bytes
    masking: bytes
    seed_digest: bytes
    signature: bytes
    certificate: str
    def __init__(self, sealing: _Optional[bytes] = ..., masking: _Optional[bytes] = ..., seed_digest: _Optional[bytes] = ..., signature: _Optional[bytes] = ..., certificate: _Optional[str] = ...) -> None: ...

class Neighbours(_message.Message):
    __slots__ = ("cohort", "keys")
    class KeysEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Keys
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Keys, _Mapping]] = ...) -> None: ...
    COHORT_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    cohort: int
    keys: _containers.MessageMap[str, Keys]
    def __init__(self, cohort: _Optional[int] = ..., keys: _Optional[_Mapping[str, Keys]] = ...) -> None: ...

class Shares(_message.Message):
    __slots__ = ("by_agent",)
    class ByAgentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    BY_AGENT_FIELD_NUMBER: _ClassVar[int]
    by_agent: _containers.ScalarMap[str, bytes]
    def __init__(self, by_agent: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Survivors(_message.Message):
    __slots__ = ("count", "neighbours")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
    count: int
    neighbours: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, count: _Optional[int] = ..., neighbours: _Optional[_Iterable[str]] = ...) -> None: ...
