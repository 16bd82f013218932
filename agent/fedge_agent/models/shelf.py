"""One model's versions on disk. Other users can read the models, and nothing else.

models/NAME/current.onnx    a link to v3-XXXX/model.onnx
models/NAME/previous.onnx   a link to what it was before
models/NAME/v3-XXXX/        whole and synced before it gets this name, and never changed
models/NAME/.incoming/ID/   a version that is being fetched and tried
"""

import json
import secrets
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from fedge.blob import Blob
from fedge.errors import BadInput
from fedge.files import make_folder, move_durably, sync, write_durably
from fedge.onnx_files.external import MODEL_NAME
from fedge.text import check_name

_CURRENT, _PREVIOUS, _INCOMING, _ABOUT = "current.onnx", "previous.onnx", ".incoming", "about.json"
_VERSIONS = "v[0-9]*-????????"


@dataclass
class Findings:
    """What a trial found out. The fields are those of the protocol's Trial, and the metric's name."""

    metric: str = ""
    reason: str = ""
    samples: int = 0
    score: float | None = None
    current_score: float | None = None
    seconds: float | None = None
    current_seconds: float | None = None
    int8: bool = False
    is_worse: bool | None = None
    # Whether `[privacy]` keeps the samples and scores on the device.
    is_confidential: bool = False


@dataclass(frozen=True)
class Shelved:
    id: str
    number: int
    digests: dict[str, str]
    findings: Findings
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / MODEL_NAME

    def is_whole(self) -> bool:
        with suppress(OSError):
            return all(Blob.from_file(self.folder / name).digest == digest for name, digest in self.digests.items())
        return False


class Shelf:
    """Its calls block. What it knows is replaced and never changed, so another thread may read it meanwhile."""

    def __init__(self, state_dir: Path, name: str) -> None:
        self.name, self._root = name, state_dir / "models" / name
        self.versions: dict[str, Shelved] = {}
        self.current: Shelved | None = None
        self.previous: Shelved | None = None

    def load(self) -> None:
        """A version that has been damaged counts as absent, and so is fetched again."""
        found = filter(None, map(_read, self._root.glob(_VERSIONS)))
        self.versions = {version.id: version for version in found if version.is_whole()}
        self.current, self.previous = self._linked(_CURRENT), self._linked(_PREVIOUS)

    def incoming(self, version_id: str) -> Path:
        folder = self._root / _INCOMING / version_id
        if not folder.exists():
            for shared in (self._root.parent, self._root):
                make_folder(shared)
                shared.chmod(0o755)
            folder.mkdir(parents=True)
        return folder

    def add(self, version_id: str, number: int, made: Path, findings: Findings) -> None:
        """Take in the folder `made`, which has the model's files."""
        digests = {}
        for path in made.iterdir():
            digests[path.name] = Blob.from_file(path).digest
            path.chmod(0o644)
            sync(path)
        about = {"id": version_id, "number": number, "digests": digests, "findings": asdict(findings)}
        write_durably(made / _ABOUT, json.dumps(about).encode())
        made.chmod(0o755)
        move_durably(made, folder := self._root / f"v{number}-{secrets.token_hex(4)}")
        self.versions = self.versions | {version_id: Shelved(version_id, number, digests, findings, folder)}

    def switch(self, version: Shelved, keep_current: bool) -> bool:
        """False, with the version forgotten, if its files no longer match their hashes."""
        if not version.is_whole():
            self._forget(version)
            return False
        if keep_current and self.current:
            self._link(_PREVIOUS, self.current)
            self.previous = self.current
        self._link(_CURRENT, version)
        self.current = version
        return True

    def keep_only(self, wanted: Collection[str], withdrawn: Collection[str]) -> None:
        """Besides these, the current version stays, and the previous one unless it is withdrawn."""
        if not self.previous or self.previous is self.current or self.previous.id in withdrawn:
            (self._root / _PREVIOUS).unlink(missing_ok=True)
            self.previous = None
        in_use = [version.id for version in (self.current, self.previous) if version]
        self.versions = {key: version for key, version in self.versions.items() if key in (*wanted, *in_use)}
        # Even a damaged model stays until there is another, since a running application may have it open.
        kept = {self._folder_of(_CURRENT), *(version.folder for version in self.versions.values())}
        kept |= {self._root / _INCOMING / key for key in wanted if key not in self.versions}
        for folder in {*self._root.glob(_VERSIONS), *self._root.glob(f"{_INCOMING}/*")} - kept:
            shutil.rmtree(folder, ignore_errors=True)

    def remove(self, version_ids: Collection[str]) -> None:
        """Even the current one. Its link goes first, so that an application never finds half a model."""
        gone = [version for key, version in self.versions.items() if key in version_ids]
        if len(gone) == len(self.versions):
            return self.clear()
        for link in (_CURRENT, _PREVIOUS):
            if self._linked(link) in gone:
                (self._root / link).unlink()
        self.versions = {key: version for key, version in self.versions.items() if version not in gone}
        self.current, self.previous = self._linked(_CURRENT), self._linked(_PREVIOUS)
        for version in gone:
            shutil.rmtree(version.folder, ignore_errors=True)
        return None

    def clear(self) -> None:
        self.versions, self.current, self.previous = {}, None, None
        (self._root / _CURRENT).unlink(missing_ok=True)
        # The folder by which a model is found at the next start goes last.
        for folder in (*self._root.glob(_VERSIONS), self._root):
            shutil.rmtree(folder, ignore_errors=True)

    def _forget(self, version: Shelved) -> None:
        self.versions = {key: other for key, other in self.versions.items() if other is not version}
        self.previous = None if self.previous is version else self.previous

    def _link(self, name: str, version: Shelved) -> None:
        draft = self._root / f".{name}"
        draft.unlink(missing_ok=True)
        draft.symlink_to(version.model.relative_to(self._root))
        draft.replace(self._root / name)
        sync(self._root)

    def _linked(self, name: str) -> Shelved | None:
        folder = self._folder_of(name)
        return next((version for version in self.versions.values() if version.folder == folder), None)

    def _folder_of(self, link: str) -> Path | None:
        with suppress(OSError):
            return self._root / (self._root / link).readlink().parent
        return None


def names_on_disk(state_dir: Path) -> list[str]:
    names = []
    for path in state_dir.glob(f"models/*/{_INCOMING}"):
        with suppress(BadInput):
            names.append(check_name(path.parent.name))
    return names


def _read(folder: Path) -> Shelved | None:
    with suppress(OSError, ValueError, TypeError):
        return TypeAdapter(Shelved).validate_python({**json.loads((folder / _ABOUT).read_bytes()), "folder": folder})
    return None
