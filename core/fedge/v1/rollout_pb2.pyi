from fedge.v1 import fleet_pb2 as _fleet_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Holdings(_message.Message):
    __slots__ = ("labels", "models", "jobs")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LABELS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    labels: _containers.ScalarMap[str, str]
    models: _containers.RepeatedCompositeFieldContainer[Holding]
    jobs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, labels: _Optional[_Mapping[str, str]] = ..., models: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ..., jobs: _Optional[_Iterable[str]] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("name", "running", "trials")
    class TrialsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Trial
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Trial, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    name: str
    running: str
    trials: _containers.MessageMap[str, Trial]
    def __init__(self, name: _Optional[str] = ..., running: _Optional[str] = ..., trials: _Optional[_Mapping[str, Trial]] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("state", "reason", "samples", "score", "current_score", "seconds", "current_seconds", "int8", "is_worse")
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    CURRENT_SCORE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    CURRENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INT8_FIELD_NUMBER: _ClassVar[int]
    IS_WORSE_FIELD_NUMBER: _ClassVar[int]
    state: str
    reason: str
    samples: int
    score: float
    current_score: float
    seconds: float
    current_seconds: float
    int8: bool
    is_worse: bool
    def __init__(self, state: _Optional[str] = ..., reason: _Optional[str] = ..., samples: _Optional[int] = ..., score: _Optional[float] = ..., current_score: _Optional[float] = ..., seconds: _Optional[float] = ..., current_seconds: _Optional[float] = ..., int8: bool = ..., is_worse: bool = ...) -> None: ...

class Lineup(_message.Message):
    __slots__ = ("orders", "deleted")
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    deleted: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, orders: _Optional[_Iterable[_Union[Order, _Mapping]]] = ..., deleted: _Optional[_Iterable[str]] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("name", "run", "canary", "withdrawn")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    CANARY_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    name: str
    run: Release
    canary: Release
    withdrawn: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., run: _Optional[_Union[Release, _Mapping]] = ..., canary: _Optional[_Union[Release, _Mapping]] = ..., withdrawn: _Optional[_Iterable[str]] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("id", "number", "job", "round", "files", "dataset", "metric", "lower_is_better", "int8", "tolerance", "kept_round", "stall_seconds", "task_version", "metadata")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _fleet_pb2.Blob
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_fleet_pb2.Blob, _Mapping]] = ...) -> None: ...
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    LOWER_IS_BETTER_FIELD_NUMBER: _ClassVar[int]
    INT8_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    KEPT_ROUND_FIELD_NUMBER: _ClassVar[int]
    STALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TASK_VERSION_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    id: str
    number: int
    job: str
    round: int
    files: _containers.MessageMap[str, _fleet_pb2.Blob]
    dataset: str
    metric: str
    lower_is_better: bool
    int8: bool
    tolerance: float
    kept_round: int
    stall_seconds: float
    task_version: int
    metadata: _containers.ScalarMap[str, str]
    def __init__(self, id: _Optional[str] = ..., number: _Optional[int] = ..., job: _Optional[str] = ..., round: _Optional[int] = ..., files: _Optional[_Mapping[str, _fleet_pb2.Blob]] = ..., dataset: _Optional[str] = ..., metric: _Optional[str] = ..., lower_is_better: bool = ..., int8: bool = ..., tolerance: _Optional[float] = ..., kept_round: _Optional[int] = ..., stall_seconds: _Optional[float] = ..., task_version: _Optional[int] = ..., metadata: _Optional[_Mapping[str, str]] = ...) -> None: ...
