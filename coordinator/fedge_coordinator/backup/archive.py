"""The tar file. A manifest comes first, with the hash of each file but the blobs, whose hashes the database has."""

import json
import lzma
import shutil
import tarfile
import zlib
from pathlib import Path

from fedge.blob import Blob
from fedge.daemon.state import check_state_dir
from fedge.errors import BadInput
from fedge.files import replacing
from fedge.worker.policy import APPROVED_FOLDER
from fedge_coordinator import config
from fedge_coordinator.installation import ADMIN_PROFILE
from fedge_coordinator.store import blobs, sqlite
from fedge_coordinator.trust import authority

STORE_PARTS = (blobs.FOLDER_NAME, sqlite.FILE_NAME)
# In the order in which a restore puts them in place. Without the last, no coordinator starts.
PARTS = (blobs.FOLDER_NAME, APPROVED_FOLDER, ADMIN_PROFILE, config.FILE_NAME, sqlite.FILE_NAME, authority.FILE_NAME)
FORMAT_FILE = "format"
# Backups from version 0.1.0 have none.
_MANIFEST = "manifest.json"


def pack(folder: Path, target: Path) -> None:
    (folder / _MANIFEST).write_text(json.dumps(_digests(folder)))
    with replacing(target) as file, tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
        for part in (_MANIFEST, FORMAT_FILE, *PARTS):
            if (folder / part).exists():
                archive.add(folder / part, part)


def unpack(source: Path, folder: Path) -> None:
    try:
        _extract(source, folder)
    except (tarfile.TarError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise BadInput(f"{source} is not a whole fedge backup: {str(error).splitlines()[0]}") from None
    if not all((folder / name).exists() for name in (FORMAT_FILE, sqlite.FILE_NAME, authority.FILE_NAME)):
        raise BadInput(f"{source} is not a whole fedge backup")
    if (folder / _MANIFEST).exists() and (folder / _MANIFEST).read_bytes() != json.dumps(_digests(folder)).encode():
        raise BadInput(f"{source} is damaged: its database, keys or settings do not match their hashes")
    check_state_dir(folder, "coordinator")


def _extract(source: Path, folder: Path) -> None:
    with tarfile.open(source) as archive:
        for entry in archive:
            parts = Path(entry.name).parts
            if entry.isfile() and parts and parts[0] in (_MANIFEST, FORMAT_FILE, *PARTS) and ".." not in parts:
                (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
                with replacing(folder / entry.name) as file:
                    shutil.copyfileobj(archive.extractfile(entry), file)  # type: ignore[arg-type]


def _digests(folder: Path) -> dict[str, str]:
    parts = [folder / part for part in (FORMAT_FILE, *PARTS) if part != blobs.FOLDER_NAME]
    files = sorted(path for part in parts for path in (part, *part.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): Blob.from_file(path).digest for path in files}
