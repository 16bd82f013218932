"""A device's current model, for the applications on it."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

from fedge.errors import BadInput, FedgeError
from fedge.serving.onnx_model import OnnxModel, Port
from fedge.text import check_name, listing

_SERVICE_STATE = Path("/var/lib/fedge-agent")
_log = logging.getLogger(__name__)


class Predictor:
    """Runs `<state_dir>/models/<name>/current.onnx`, and follows it to each new version. Threads may share one."""

    def __init__(
        self, name: str, state_dir: str | Path | None = None, *, cuda: bool = True, threads: int | None = None
    ) -> None:
        self.name = check_name(name)
        self.path = _models_folder(state_dir) / name / "current.onnx"
        self._path_bytes, self._cuda, self._threads = os.fsencode(self.path), cuda, threads
        self._loading = threading.Lock()
        self._seen = self._stamp()
        self._model = OnnxModel(self.path, cuda=cuda, threads=threads)

    def predict(self, /, *arrays: Any, **named: Any) -> Any:
        """A batch for each input, in order or by name. Returns an array, or a dictionary for several outputs."""
        return self.current().predict(arrays, named)

    @property
    def metadata(self) -> dict[str, str]:
        """Such as "fedge.job", "fedge.round" and "classes"."""
        return self.current().metadata

    @property
    def inputs(self) -> list[Port]:
        return self.current().inputs

    @property
    def outputs(self) -> list[Port]:
        return self.current().outputs

    def current(self) -> OnnxModel:
        """One version, whose metadata and predictions stay together whatever is promoted meanwhile."""
        # While one thread loads a new version, the others go on with the old.
        if self._stamp() != self._seen and self._loading.acquire(blocking=False):
            try:
                self._reload()
            finally:
                self._loading.release()
        return self._model

    def _reload(self) -> None:
        if (stamp := self._stamp()) == self._seen:
            return
        try:
            self._model = OnnxModel(self.path, cuda=self._cuda, threads=self._threads)
        except FedgeError as error:
            _log.warning("%s has changed, but the version before it stays in use: %s", self.path, error)
        self._seen = stamp

    def _stamp(self) -> tuple[int, int, int]:
        try:
            status = os.stat(self._path_bytes)  # noqa: PTH116 (Path.stat costs more, on every prediction)
        except PermissionError:
            raise FedgeError(f"this user may not read {self.path}; check the modes of the folders above it") from None
        except (FileNotFoundError, NotADirectoryError):
            models = self.path.parents[1]
            others = listing(sorted(path.parent.name for path in models.glob("*/current.onnx")), 10)
            advice = f"it has {others}" if others else "run `fedge model promote JOB`, or give the agent's state folder"
            raise BadInput(f"there is no model {self.name!r} in {models}; {advice}") from None
        return status.st_ino, status.st_mtime_ns, status.st_size


def _models_folder(state_dir: str | Path | None) -> Path:
    """By default that of the system's agent, or of this user's. An application's STATE_DIRECTORY is its own."""
    own = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "fedge", "agent").expanduser()
    default = _SERVICE_STATE if _SERVICE_STATE.exists() and not own.exists() else own
    return Path(state_dir or default).expanduser().absolute() / "models"
