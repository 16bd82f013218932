"""A job's folder as one reproducible zip file."""

import io
import os
import stat
import zipfile
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from fedge.blob import Blob
from fedge.errors import BadInput
from fedge.text import size

MAX_BYTES = 32 * 2**20
MAX_FILES = 2000
MAX_ARCHIVE_BYTES = MAX_BYTES + 2 * 2**20
_NOT_JOB_CODE = {"__pycache__", "node_modules", "site-packages"}


def pack(folder: Path, include: Sequence[str] = ()) -> tuple[Blob, list[str]]:
    """The bundle, which holds job.toml, Python files and what `include` matches, and the files left behind."""
    taken: dict[str, int] = {}
    left, unused = [], set(include)
    for path in _visible_files(folder):
        name = path.relative_to(folder).as_posix()
        matched = {glob for glob in include if fnmatchcase(name, glob) or name.startswith(glob.rstrip("/") + "/")}
        unused -= matched
        if not (matched or name == "job.toml" or path.suffix == ".py"):
            left.append(name)
        elif not path.resolve().is_relative_to(folder.resolve()) or not path.is_file():
            raise BadInput(f"{name} is not a plain file inside the job's folder; copy it in, or remove it")
        else:
            taken[name] = path.stat().st_size
    if unused:
        raise BadInput(f"job.toml: include: {min(unused)!r} matches no file (hidden files never travel)")
    _check_limits(taken)
    buffer = io.BytesIO()
    # Stored, not compressed: the hash, which owners approve, must not depend on a version of zlib.
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(taken):
            archive.writestr(zipfile.ZipInfo(name), (folder / name).read_bytes())
    return Blob.of(buffer.getvalue()), left


def read(bundle: Blob) -> dict[str, bytes]:
    """The files of a bundle that may have come from anyone, by their safe relative paths."""
    if bundle.size > MAX_ARCHIVE_BYTES:
        raise BadInput(f"the job's folder is over the limit of {size(MAX_BYTES)}")
    try:
        with zipfile.ZipFile(io.BytesIO(bundle.read())) as archive:
            entries = archive.infolist()
            for entry in entries:
                _check_entry(entry)
            _check_limits({entry.filename: entry.file_size for entry in entries})
            files = {entry.filename: archive.read(entry.filename) for entry in archive.NameToInfo.values()}
    except BadInput:
        raise
    except (zipfile.BadZipFile, ValueError, EOFError, RuntimeError, OverflowError) as error:
        raise BadInput(f"the job's bundle is damaged: {error}") from None
    if "job.toml" not in files:
        raise BadInput("the job's bundle has no job.toml")
    if clash := files.keys() & {str(parent) for name in files for parent in PurePosixPath(name).parents}:
        raise BadInput(f"the job's bundle has both a file and a folder named {min(clash)!r}")
    return files


def unpack(bundle: Blob, folder: Path) -> None:
    for name, data in read(bundle).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if _may_hold_job_code(Path(parent, name)))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _may_hold_job_code(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return not (is_environment or folder.name.startswith(".") or folder.name in _NOT_JOB_CODE)


def _check_entry(entry: zipfile.ZipInfo) -> None:
    parts = entry.filename.split("/")
    if len(entry.filename.encode()) > 255 or any(not part or part.startswith(".") for part in parts):
        raise BadInput(f"the job's bundle holds the unsafe path {entry.filename[:255]!r}")
    if entry.compress_type != zipfile.ZIP_STORED or stat.S_ISLNK(entry.external_attr >> 16):
        raise BadInput(f"{entry.filename!r} in the job's bundle is not a plain, uncompressed file")


def _check_limits(sizes: dict[str, int]) -> None:
    if len(sizes) > MAX_FILES:
        raise BadInput(f"the job's folder has {len(sizes)} files to send; the limit is {MAX_FILES}")
    if sum(sizes.values()) > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise BadInput(
            f"the job's folder is over the limit of {size(MAX_BYTES)}: {largest} is {size(sizes[largest])}. "
            "Data belongs on the devices, and first weights under [model] weights"
        )
