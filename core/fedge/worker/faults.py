"""Whose fault an exception is, said without its text, which may quote private data."""

import errno
import os
import re
import socket
import traceback
from collections.abc import Iterator
from pathlib import Path

from fedge.errors import FedgeError, is_disk_full
from fedge.worker.steps import is_from_reading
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
# A read of an open file fails with these, and no name, when a card or a mount has gone.
_FAILING_STORAGE = (errno.EIO, errno.ESTALE, errno.ENOTCONN)
_MISFIT_HELP = "the model does not fit the data: do their shapes, dtypes and classes match?"


def classify(error: BaseException, setup: Setup) -> WorkFailed:
    is_data = _is_about_the_data(error, setup)
    if isinstance(error, FedgeError):
        failure = WorkFailed.of(error)
        return data_fault(str(failure), failure.private) if is_data and failure.fault == Fault.JOB else failure
    kind, private, where = type(error).__name__, str(error) or "(no message)", _location(error, setup, is_data)
    causes = list(_causes(error))
    if isinstance(error, ModuleNotFoundError) and error.name:
        return WorkFailed(Fault.UNFIT, f"the package {error.name!r} is not installed here (imported{where})")
    if any(map(is_disk_full, causes)):
        return WorkFailed.for_a_full_disk()
    # On a CPU, torch gives this no type or code of its own.
    if isinstance(error, MemoryError) or kind == "OutOfMemoryError" or "can't allocate memory" in private:
        return WorkFailed(Fault.SYSTEM, f"system fault: out of memory{where}; try a smaller batch_size", private)
    reason = f"{kind}{where}"
    if setup.sandboxed and any(isinstance(cause, PermissionError | socket.gaierror) for cause in causes):
        reason += f" ({_SANDBOX_HELP})"
    elif isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        reason += _about_a_missing_file(error, setup)
    elif isinstance(error, SystemExit):
        reason += " (a script's own run belongs under `if __name__ == '__main__':`, and its options in [params])"
    elif is_data:
        reason += " (is the data whole, and does the task read it rightly?)"
    elif _MISFIT.search(private) and where.startswith(" at "):
        reason += f" ({_MISFIT_HELP})"
    if is_data:
        return data_fault(f"reading it raised {reason}", private)
    return WorkFailed(Fault.JOB, f"job fault: {reason}", private)


def data_fault(reason: str, private: str = "") -> WorkFailed:
    return WorkFailed(Fault.DATA, f"data fault: {reason}", private)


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


def _is_about_the_data(error: BaseException, setup: Setup) -> bool:
    if not setup.dataset:
        return False
    if is_from_reading(error):
        return True
    roots = setup.dataset, os.path.realpath(setup.dataset)
    return any(_is_in_dataset(cause, roots) for cause in (error, error.__cause__) if isinstance(cause, OSError))


def _is_in_dataset(error: OSError, roots: tuple[str, ...]) -> bool:
    if error.filename is None and error.errno in _FAILING_STORAGE:
        return True
    # NumPy gives the path only in its message.
    named = os.fsdecode(error.filename) if isinstance(error.filename, bytes) else str(error.filename or error)
    return any(re.search(rf"{re.escape(root)}(?![\w.-])", named) for root in roots)


def _about_a_missing_file(error: OSError, setup: Setup) -> str:
    # NumPy gives the path only in its message.
    path = Path(str(error.filename or error))
    if not path.is_absolute() or path.is_relative_to(setup.job_folder):
        return " (besides job.toml and Python files, only what `include` lists travels with a job)"
    return " (is the dataset's path right, and does it hold the files that the task reads?)"


def _location(error: BaseException, setup: Setup, is_data: bool) -> str:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    if is_data:
        # A DataLoader raises its worker's error anew, with that traceback as text.
        places += re.findall(rf'File "({re.escape(setup.job_folder)}/[\w/]+\.py)", line (\d+)', str(error))
    for filename, line in reversed(places):
        if Path(filename).is_relative_to(setup.job_folder):
            return f" at {Path(filename).relative_to(setup.job_folder)}:{line}"
    if not is_data and any(filename.startswith(_DEFAULT_LOOPS) for filename, _ in places):
        return " in the default loop, where the model meets the data (do their shapes, dtypes and classes match?)"
    return f" in {Path(places[-1][0]).name}:{places[-1][1]}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__
