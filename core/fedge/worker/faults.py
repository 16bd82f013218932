"""Whose fault an exception is, said without its text, which may quote private data."""

import re
import socket
import traceback
from collections.abc import Iterator
from pathlib import Path

from fedge.errors import FedgeError, is_disk_full
from fedge.worker_messages import Fault, Setup, WorkFailed

_SANDBOX_HELP = (
    "the sandbox lets job code read only its job and its dataset, write only its scratch folder (tempfile), and "
    "use no network. Name pretrained weights under [model] weights, and other files in `include`"
)
_FEDGE = Path(__file__).parents[1]
_DEFAULT_LOOPS = str(_FEDGE / "pytorch" / "training")
_PYTHON = Path(traceback.__file__).parent
_PLUMBING = re.compile(
    rf"{re.escape(str(_FEDGE))}/|<frozen |.*-packages/(torch|numpy)/|{re.escape(str(_PYTHON))}/(?!.*-packages/)"
)
# What torch says when a model meets data that it was not made for.
_MISFIT = re.compile(
    r"shapes cannot be multiplied|must match the size of|expected input.* channels|is invalid for input of size"
    r"|must have the same dtype|Target -?\d+ is out of bounds|index out of range in self"
)
_MISFIT_HELP = "the model does not fit the data: do their shapes, dtypes and classes match?"


def classify(error: BaseException, setup: Setup) -> WorkFailed:
    if isinstance(error, FedgeError):
        return WorkFailed.of(error)
    kind, private, where = type(error).__name__, str(error) or "(no message)", _location(error, setup)
    causes = list(_causes(error))
    if isinstance(error, ModuleNotFoundError) and error.name:
        return WorkFailed(Fault.UNFIT, f"the package {error.name!r} is not installed here (imported{where})")
    if any(map(is_disk_full, causes)):
        return WorkFailed.for_a_full_disk()
    # On a CPU, torch gives this no type or code of its own.
    if isinstance(error, MemoryError) or kind == "OutOfMemoryError" or "can't allocate memory" in private:
        return WorkFailed(Fault.SYSTEM, f"system fault: out of memory{where}; try a smaller batch_size", private)
    reason = f"job fault: {kind}{where}"
    if setup.sandboxed and any(isinstance(cause, PermissionError | socket.gaierror) for cause in causes):
        reason += f" ({_SANDBOX_HELP})"
    elif isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        reason += _about_a_missing_file(error, setup)
    elif isinstance(error, SystemExit):
        reason += " (a script's own run belongs under `if __name__ == '__main__':`, and its options in [params])"
    elif _MISFIT.search(private) and where.startswith(" at "):
        reason += f" ({_MISFIT_HELP})"
    return WorkFailed(Fault.JOB, reason, private)


def users_traceback(error: BaseException, setup: Setup) -> str:
    """The frames that the job's author can act on. All of them only if the fault may be fedge's own."""
    whole = traceback.TracebackException.from_exception(error)
    if not any(frame.filename.startswith((setup.job_folder, _DEFAULT_LOOPS)) for frame in whole.stack):
        return "".join(whole.format())
    part: traceback.TracebackException | None = whole
    while part:
        part.stack[:] = [frame for frame in part.stack if not _PLUMBING.match(frame.filename)]
        part = part.__cause__ or part.__context__
    return "".join(whole.format()).replace(f"{setup.job_folder}/", "") if whole.stack else ""


def _about_a_missing_file(error: OSError, setup: Setup) -> str:
    # NumPy gives the path only in its message.
    path = Path(str(error.filename or error))
    if not path.is_absolute() or path.is_relative_to(setup.job_folder):
        return " (besides job.toml and Python files, only what `include` lists travels with a job)"
    return " (is the dataset's path right, and does it hold the files that the task reads?)"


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
