from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PingRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Blob(_message.Message):
    __slots__ = ("digest", "size", "data")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    digest: str
    size: int
    data: bytes
    def __init__(self, digest: _Optional[str] = ..., size: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class AgentMessage(_message.Message):
    __slots__ = ("hello", "standing", "heartbeat", "result", "failure", "log")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    standing: Standing
    heartbeat: Heartbeat
    result: Result
    failure: Failure
    log: Log
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., log: _Optional[_Union[Log, _Mapping]] = ...) -> None: ...

class CoordinatorMessage(_message.Message):
    __slots__ = ("welcome", "assignment", "withdrawal", "job_ended", "job_paused", "models_changed", "pulse")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWAL_FIELD_NUMBER: _ClassVar[int]
    JOB_ENDED_FIELD_NUMBER: _ClassVar[int]
    JOB_PAUSED_FIELD_NUMBER: _ClassVar[int]
    MODELS_CHANGED_FIELD_NUMBER: _ClassVar[int]
    PULSE_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    assignment: Assignment
    withdrawal: Withdrawal
    job_ended: JobEnded
    job_paused: JobPaused
    models_changed: ModelsChanged
    pulse: Pulse
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., withdrawal: _Optional[_Union[Withdrawal, _Mapping]] = ..., job_ended: _Optional[_Union[JobEnded, _Mapping]] = ..., job_paused: _Optional[_Union[JobPaused, _Mapping]] = ..., models_changed: _Optional[_Union[ModelsChanged, _Mapping]] = ..., pulse: _Optional[_Union[Pulse, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "version", "standing", "boot")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    BOOT_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    standing: Standing
    boot: str
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., boot: _Optional[str] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("datasets", "labels", "device", "sits_out")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SITS_OUT_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedScalarFieldContainer[str]
    labels: _containers.ScalarMap[str, str]
    device: str
    sits_out: str
    def __init__(self, datasets: _Optional[_Iterable[str]] = ..., labels: _Optional[_Mapping[str, str]] = ..., device: _Optional[str] = ..., sits_out: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("protocol", "time", "jobs", "roots_digest", "roots")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    ROOTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ROOTS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    time: float
    jobs: _containers.RepeatedScalarFieldContainer[str]
    roots_digest: str
    roots: str
    def __init__(self, protocol: _Optional[int] = ..., time: _Optional[float] = ..., jobs: _Optional[_Iterable[str]] = ..., roots_digest: _Optional[str] = ..., roots: _Optional[str] = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("id", "job", "round", "kind", "bundle", "inputs", "options", "max_result_bytes", "kept_round", "stall_seconds", "protocol", "task_version", "patch", "patch_base", "max_riding_bytes", "kept_work")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Blob
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Blob, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_RESULT_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEPT_ROUND_FIELD_NUMBER: _ClassVar[int]
    STALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TASK_VERSION_FIELD_NUMBER: _ClassVar[int]
    PATCH_FIELD_NUMBER: _ClassVar[int]
    PATCH_BASE_FIELD_NUMBER: _ClassVar[int]
    MAX_RIDING_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEPT_WORK_FIELD_NUMBER: _ClassVar[int]
    id: str
    job: str
    round: int
    kind: str
    bundle: Blob
    inputs: _containers.MessageMap[str, Blob]
    options: str
    max_result_bytes: int
    kept_round: int
    stall_seconds: float
    protocol: int
    task_version: int
    patch: Blob
    patch_base: str
    max_riding_bytes: int
    kept_work: str
    def __init__(self, id: _Optional[str] = ..., job: _Optional[str] = ..., round: _Optional[int] = ..., kind: _Optional[str] = ..., bundle: _Optional[_Union[Blob, _Mapping]] = ..., inputs: _Optional[_Mapping[str, Blob]] = ..., options: _Optional[str] = ..., max_result_bytes: _Optional[int] = ..., kept_round: _Optional[int] = ..., stall_seconds: _Optional[float] = ..., protocol: _Optional[int] = ..., task_version: _Optional[int] = ..., patch: _Optional[_Union[Blob, _Mapping]] = ..., patch_base: _Optional[str] = ..., max_riding_bytes: _Optional[int] = ..., kept_work: _Optional[str] = ...) -> None: ...

class Withdrawal(_message.Message):
    __slots__ = ("assignment", "rejected_because")
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    REJECTED_BECAUSE_FIELD_NUMBER: _ClassVar[int]
    assignment: str
    rejected_because: str
    def __init__(self, assignment: _Optional[str] = ..., rejected_because: _Optional[str] = ...) -> None: ...

class JobEnded(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class JobPaused(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class Pulse(_message.Message):
    __slots__ = ("next_within_seconds", "addresses")
    NEXT_WITHIN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    next_within_seconds: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, next_within_seconds: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class ModelsChanged(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("held",)
    class Held(_message.Message):
        __slots__ = ("assignment", "job", "round", "progress", "is_stalled")
        ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
        JOB_FIELD_NUMBER: _ClassVar[int]
        ROUND_FIELD_NUMBER: _ClassVar[int]
        PROGRESS_FIELD_NUMBER: _ClassVar[int]
        IS_STALLED_FIELD_NUMBER: _ClassVar[int]
        assignment: str
        job: str
        round: int
        progress: str
        is_stalled: bool
        def __init__(self, assignment: _Optional[str] = ..., job: _Optional[str] = ..., round: _Optional[int] = ..., progress: _Optional[str] = ..., is_stalled: bool = ...) -> None: ...
    HELD_FIELD_NUMBER: _ClassVar[int]
    held: _containers.RepeatedCompositeFieldContainer[Heartbeat.Held]
    def __init__(self, held: _Optional[_Iterable[_Union[Heartbeat.Held, _Mapping]]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("assignment", "samples", "metrics", "seconds", "payload", "state_was_lost")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    STATE_WAS_LOST_FIELD_NUMBER: _ClassVar[int]
    assignment: str
    samples: int
    metrics: _containers.ScalarMap[str, float]
    seconds: float
    payload: Blob
    state_was_lost: bool
    def __init__(self, assignment: _Optional[str] = ..., samples: _Optional[int] = ..., metrics: _Optional[_Mapping[str, float]] = ..., seconds: _Optional[float] = ..., payload: _Optional[_Union[Blob, _Mapping]] = ..., state_was_lost: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("assignment", "reason", "declined", "fault")
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    assignment: str
    reason: str
    declined: bool
    fault: str
    def __init__(self, assignment: _Optional[str] = ..., reason: _Optional[str] = ..., declined: bool = ..., fault: _Optional[str] = ...) -> None: ...

class Log(_message.Message):
    __slots__ = ("job", "text")
    JOB_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    job: str
    text: str
    def __init__(self, job: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class Want(_message.Message):
    __slots__ = ("assignment", "digest", "offset", "length")
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    assignment: str
    digest: str
    offset: int
    length: int
    def __init__(self, assignment: _Optional[str] = ..., digest: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class UploadPiece(_message.Message):
    __slots__ = ("result", "data")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    result: Result
    data: bytes
    def __init__(self, result: _Optional[_Union[Result, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Offset(_message.Message):
    __slots__ = ("offset",)
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    offset: int
    def __init__(self, offset: _Optional[int] = ...) -> None: ...
