"""Whose fault an exception is, said without its text, which may quote private data."""

import socket
import traceback
from collections.abc import Iterator
from pathlib import Path

from fedge.errors import FedgeError
from fedge.worker.messages import DISK_FULL, Fault, Setup, WorkFailed, is_disk_full

_SANDBOX_HELP = (
    "the sandbox lets job code read only its job and its dataset, write only its scratch folder (tempfile), and "
    "use no network. Name pretrained weights under [model] weights, and other files in `include`"
)
_DEFAULT_LOOPS = str(Path(__file__).parents[1] / "training")


def classify(error: BaseException, setup: Setup) -> WorkFailed:
    if isinstance(error, FedgeError):
        return WorkFailed.of(error)
    kind, private, where = type(error).__name__, str(error) or "(no message)", _location(error, setup)
    causes = list(_causes(error))
    if isinstance(error, ModuleNotFoundError) and error.name:
        return WorkFailed(Fault.UNFIT, f"the package {error.name!r} is not installed here (imported{where})")
    if any(map(is_disk_full, causes)):
        return WorkFailed(Fault.UNFIT, DISK_FULL)
    if isinstance(error, MemoryError) or kind == "OutOfMemoryError" or "can't allocate memory" in private:
        return WorkFailed(Fault.SYSTEM, f"system fault: out of memory{where}; try a smaller batch_size", private)
    reason = f"job fault: {kind}{where}"
    if setup.sandboxed and any(isinstance(cause, PermissionError | socket.gaierror) for cause in causes):
        reason += f" ({_SANDBOX_HELP})"
    elif isinstance(error, FileNotFoundError) and not Path(str(error.filename)).is_absolute():
        reason += " (besides job.toml and Python files, only what `include` lists travels with a job)"
    return WorkFailed(Fault.JOB, reason, private)


def _location(error: BaseException, setup: Setup) -> str:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    for filename, line in reversed(places):
        if Path(filename).is_relative_to(setup.job_folder):
            return f" at {Path(filename).relative_to(setup.job_folder)}:{line}"
    if any(filename.startswith(_DEFAULT_LOOPS) for filename, _ in places):
        return " in the default loop, where the model meets the data (do their shapes, dtypes and classes match?)"
    return f" in {Path(places[-1][0]).name}:{places[-1][1]}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
