"""A daemon's state folder: where it is, its format version, and its one owner."""

import atexit
import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from fedge.errors import BadInput, FedgeError
from fedge.files import make_folder, write_durably

FORMAT = 1


def find_state_dir(given: Path | None, daemon: str) -> Path:
    from_systemd = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "fedge", daemon)
    folder = Path(given or from_systemd or home).expanduser().resolve()
    if os.geteuid() == 0:
        atexit.register(_hand_back, folder)
    return folder


def prepare_state_dir(folder: Path, daemon: str) -> None:
    make_folder(folder)
    if not (folder / "format").exists():
        write_durably(folder / "format", f"{daemon} {FORMAT}\n".encode())
    check_state_dir(folder, daemon)


def check_state_dir(folder: Path, daemon: str) -> None:
    if folder.exists() and not os.access(folder, os.R_OK | os.X_OK):
        raise FedgeError(f"{folder} belongs to another user; run this with sudo, or give the right --state-dir")
    if not (folder / "format").exists():
        first_step = "fedge-agent join TOKEN" if daemon == "agent" else "fedge-coordinator init --host NAME"
        raise BadInput(f"{folder} is not set up; run `{first_step}` first, or give the right --state-dir")
    owner, _, version = (folder / "format").read_text().strip().partition(" ")
    if owner != daemon:
        raise BadInput(f"{folder} is not the state folder of a fedge {daemon}; each daemon needs its own")
    if version != str(FORMAT):
        raise BadInput(f"{folder} has format {version}, from a newer fedge; upgrade this one")


def lock_state_dir(folder: Path, daemon: str) -> BinaryIO:
    """Held until the returned file is closed or the process ends, however it ends."""
    file = (folder / "format").open("rb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise FedgeError(f"another fedge-{daemon} is already running on {folder}") from None
    return file


def _hand_back(folder: Path) -> None:
    """What a command run with sudo wrote must stay readable by the service's own user."""
    with suppress(FileNotFoundError):
        owner = folder.stat()
        for _, folders, files, parent in os.fwalk(folder) if owner.st_uid else ():
            for name in (*folders, *files):
                with suppress(FileNotFoundError):
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)
