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
# As /proc/self/mountinfo names them, less any "fuse." before.
_NETWORK_FILE_SYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "coda", "ncpfs", "davfs", "sshfs", "curlftpfs", "smbnetfs"),
    *("ceph", "ceph-fuse", "glusterfs", "lustre", "gpfs", "beegfs", "panfs", "pvfs2", "wekafs", "gfs2", "ocfs2"),
    *("s3fs", "gcsfuse", "goofys", "geesefs", "mountpoint-s3", "blobfuse", "blobfuse2", "rclone"),
    *("juicefs", "seaweedfs", "mfs", "moosefs", "lizardfs", "gvfsd-fuse"),
}


def find_state_dir(given: Path | None, daemon: str) -> Path:
    from_systemd = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "fedge", daemon)
    folder = Path(given or from_systemd or home).expanduser().resolve()
    if os.geteuid() == 0:
        atexit.register(_hand_back, folder)
    return folder


def prepare_state_dir(folder: Path, daemon: str) -> None:
    _check_file_system(folder, daemon)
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
    _check_file_system(folder, daemon)
    file = (folder / "format").open("rb")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise FedgeError(f"another fedge-{daemon} is already running on {folder}") from None
    return file


def _check_file_system(folder: Path, daemon: str) -> None:
    """Only before a folder is filled or served, so that one which is already there can still be backed up."""
    if daemon == "coordinator" and (kind := network_file_system(folder)):
        raise BadInput(
            f"{folder} is on a network file system ({kind}), where a coordinator can trust neither its locks nor its "
            "database. Give --state-dir a folder on a local disk. To move an installation, stop it and move the whole "
            "folder, or use `fedge-coordinator backup` and `restore`"
        )


def network_file_system(folder: Path, mounts: Path = Path("/proc/self/mountinfo")) -> str | None:
    """The kind that holds the folder, or will. None for a local one, or if this machine does not say."""
    with suppress(OSError):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        # The dot makes an automounter mount it.
        device = os.stat(f"{nearest}/.").st_dev  # noqa: PTH116
        for line in mounts.read_bytes().splitlines():
            mount, _, source = line.decode(errors="replace").partition(" - ")
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                kind, name = source.split()[:2]
                # Some FUSE programs give their name only as the source.
                kind = name.partition("#")[0] if kind == "fuse" else kind.removeprefix("fuse.")
                return kind if kind in _NETWORK_FILE_SYSTEMS else None
    return None


def _hand_back(folder: Path) -> None:
    """What a command run with sudo wrote must stay readable by the service's own user."""
    with suppress(FileNotFoundError):
        owner = folder.stat()
        for _, folders, files, parent in os.fwalk(folder) if owner.st_uid else ():
            for name in (*folders, *files):
                with suppress(FileNotFoundError):
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)
