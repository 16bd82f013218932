"""onnxruntime sessions, with its errors in the user's terms."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from fedge.errors import FedgeError

Session = Any
# A batch: an array for each of a model's inputs or outputs, by name.
Feed = Mapping[str, NDArray[Any]]

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_ONLY_FATAL = 4


def open_session(model: Path | bytes, *, cuda: bool = True, threads: int | None = None) -> Session:
    """On the GPU if onnxruntime has a provider for it, unless `cuda` is False."""
    options = onnxruntime.SessionOptions()
    # Its errors are raised as well, so logging them would say each twice.
    options.log_severity_level = _ONLY_FATAL
    options.intra_op_num_threads = threads or 0
    # Without VNNI, x86's fastest int8 sums can overflow. The exact ones take twice as long, even with it.
    options.add_session_config_entry("session.x64quantprecision", "0" if _has_vnni() else "1")
    providers = [_CUDA, _CPU] if cuda and _CUDA in onnxruntime.get_available_providers() else [_CPU]
    # External data lies beside the file itself, not beside a link to it.
    source = model if isinstance(model, bytes) else str(model.resolve())
    with explained("onnxruntime cannot load the model"):
        return onnxruntime.InferenceSession(source, options, providers=providers)


@cache
def _has_vnni() -> bool:
    with suppress(OSError):
        return "_vnni" in Path("/proc/cpuinfo").read_text()
    return False


def metadata_of(session: Session) -> dict[str, str]:
    return dict(session.get_modelmeta().custom_metadata_map)


@contextmanager
def explained(problem: str, kind: type[FedgeError] = FedgeError) -> Iterator[None]:
    """onnxruntime's exceptions have no base class of their own."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise kind(f"{problem}: {first_line(error)}") from None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
