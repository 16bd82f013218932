from fedge.v1 import fleet_pb2 as _fleet_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Document(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class JobRequest(_message.Message):
    __slots__ = ("job", "latest")
    JOB_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    job: str
    latest: int
    def __init__(self, job: _Optional[str] = ..., latest: _Optional[int] = ...) -> None: ...

class ResumeRequest(_message.Message):
    __slots__ = ("job", "rounds", "latest", "from_round")
    JOB_FIELD_NUMBER: _ClassVar[int]
    ROUNDS_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    FROM_ROUND_FIELD_NUMBER: _ClassVar[int]
    job: str
    rounds: int
    latest: int
    from_round: int
    def __init__(self, job: _Optional[str] = ..., rounds: _Optional[int] = ..., latest: _Optional[int] = ..., from_round: _Optional[int] = ...) -> None: ...

class DeleteJobsRequest(_message.Message):
    __slots__ = ("jobs", "older_than_seconds", "dry_run")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    OLDER_THAN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedScalarFieldContainer[str]
    older_than_seconds: float
    dry_run: bool
    def __init__(self, jobs: _Optional[_Iterable[str]] = ..., older_than_seconds: _Optional[float] = ..., dry_run: bool = ...) -> None: ...

class SubmitPiece(_message.Message):
    __slots__ = ("bundle", "weights")
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    bundle: bytes
    weights: bytes
    def __init__(self, bundle: _Optional[bytes] = ..., weights: _Optional[bytes] = ...) -> None: ...

class LogsRequest(_message.Message):
    __slots__ = ("job", "after")
    JOB_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    job: str
    after: int
    def __init__(self, job: _Optional[str] = ..., after: _Optional[int] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("job", "format", "round")
    JOB_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    job: str
    format: str
    round: str
    def __init__(self, job: _Optional[str] = ..., format: _Optional[str] = ..., round: _Optional[str] = ...) -> None: ...

class ExportPiece(_message.Message):
    __slots__ = ("about", "chunk")
    ABOUT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    about: Document
    chunk: _fleet_pb2.Chunk
    def __init__(self, about: _Optional[_Union[Document, _Mapping]] = ..., chunk: _Optional[_Union[_fleet_pb2.Chunk, _Mapping]] = ...) -> None: ...

class ModelRequest(_message.Message):
    __slots__ = ("name", "brief")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BRIEF_FIELD_NUMBER: _ClassVar[int]
    name: str
    brief: bool
    def __init__(self, name: _Optional[str] = ..., brief: bool = ...) -> None: ...

class PromoteRequest(_message.Message):
    __slots__ = ("job", "round", "name", "terms")
    JOB_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    job: str
    round: str
    name: str
    terms: str
    def __init__(self, job: _Optional[str] = ..., round: _Optional[str] = ..., name: _Optional[str] = ..., terms: _Optional[str] = ...) -> None: ...

class RollBackRequest(_message.Message):
    __slots__ = ("name", "to")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TO_FIELD_NUMBER: _ClassVar[int]
    name: str
    to: int
    def __init__(self, name: _Optional[str] = ..., to: _Optional[int] = ...) -> None: ...

class RevokeMemberRequest(_message.Message):
    __slots__ = ("name", "is_agent")
    NAME_FIELD_NUMBER: _ClassVar[int]
    IS_AGENT_FIELD_NUMBER: _ClassVar[int]
    name: str
    is_agent: bool
    def __init__(self, name: _Optional[str] = ..., is_agent: bool = ...) -> None: ...

class DeleteAgentRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class CreateTokenRequest(_message.Message):
    __slots__ = ("role", "uses", "ttl_seconds")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    role: str
    uses: int
    ttl_seconds: float
    def __init__(self, role: _Optional[str] = ..., uses: _Optional[int] = ..., ttl_seconds: _Optional[float] = ...) -> None: ...

class RevokeTokenRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class AuditRequest(_message.Message):
    __slots__ = ("limit",)
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    limit: int
    def __init__(self, limit: _Optional[int] = ...) -> None: ...
