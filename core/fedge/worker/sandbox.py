"""Confines a worker with what Linux offers an unprivileged process: Landlock for files, seccomp for the network.

Both bind only the calling thread and its children, so `confine` runs before any library starts a thread.
"""

import ctypes
import errno
import os
import platform
import socket
import struct
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)

_SYSTEM_READABLE = (
    "/bin /sbin /lib* /usr/bin /usr/sbin /usr/lib* /usr/include /usr/local/bin /usr/local/lib* /usr/local/cuda* "
    "/usr/local/nvidia /usr/share/zoneinfo /usr/share/fonts /usr/share/locale /proc /sys /dev/random /dev/urandom "
    "/etc/ld.so.cache /etc/localtime /etc/passwd /etc/group /etc/nsswitch.conf /etc/os-release /etc/mime.types "
    "/etc/fonts /etc/python3* /etc/nv_tegra_release"
)
_SYSTEM_WRITABLE = "/dev/null /dev/zero /dev/shm"
_GPU_WRITABLE = "/dev/nvidia* /dev/nvhost* /dev/nvmap /dev/nvgpu /dev/dri /proc/self/task"

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = (
    1 << bit for bit in (0, 1, 2, 3, 14, 15, 16)
)
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
# How many kinds of file access each version of Landlock can control.
_SOCKETS_SINCE = 9
_RIGHTS_SINCE = {1: 13, 2: 14, 3: 15, 5: 16, _SOCKETS_SINCE: 17}
_SCOPES_SINCE, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 0b11


class _Calls(NamedTuple):
    audit_arch: int
    socket: int
    # truncate, which older Landlock does not see; io_uring_setup, which can open sockets; the keyring calls;
    # and setsid and setpgid, by which a child would outlive the worker's process group.
    refused: tuple[int, ...]
    # The chmod family, which Landlock does not see. It reports success, because copying a file calls it.
    ignored: tuple[int, ...]


_CALLS = {
    "x86_64": _Calls(0xC000003E, 41, (76, 425, 248, 249, 250, 112, 109), (90, 91, 268, 452)),
    "aarch64": _Calls(0xC00000B7, 198, (45, 425, 217, 218, 219, 157, 154), (52, 53, 452)),
}


def landlock_version() -> int:
    """0 where this kernel cannot confine a worker."""
    if platform.machine() not in _CALLS:
        return 0
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


def confines_sockets() -> bool:
    """Whether a worker can be kept from the Unix sockets that were not named for it."""
    return landlock_version() >= _SOCKETS_SINCE


def die_with_parent() -> None:
    _prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL


def confine(readable: Collection[str], writable: Iterable[str], hidden: Iterable[str], gpu: bool) -> None:
    python = [*sys.path, *(f"{root}/{part}" for root in {sys.prefix, sys.base_prefix} for part in ("bin", "lib"))]
    system = [*_expand(_SYSTEM_READABLE), *filter(None, python), f"{sys.prefix}/pyvenv.cfg"]
    devices = _expand(f"{_SYSTEM_WRITABLE} {_GPU_WRITABLE if gpu else ''}")
    secrets = [Path(path).resolve() for path in hidden]
    grants = [grant for path in (*system, *readable) for grant in _around(Path(path).resolve(), _READ, secrets)]
    # A socket is reachable only where it is named itself, not where its folder is.
    grants += [(Path(path).resolve(), _RESOLVE_UNIX | _READ_FILE) for path in readable if Path(path).is_socket()]
    for paths, rights in ((devices, ~_RESOLVE_UNIX), (writable, ~0)):
        grants += [grant for path in paths for grant in _around(Path(path).resolve(), rights, secrets)]
    _prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    # A daemon that runs as root would otherwise pass on powers that reach around the rest.
    _check(_libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))
    _restrict_files(grants)
    _restrict_calls(_CALLS[platform.machine()])


def admitted(path: str, hidden: Iterable[str]) -> set[tuple[int, int]]:
    """The files that a grant of `path` holds on to. What replaces one of them, or is mounted over it, is outside."""
    secrets = [Path(each).resolve() for each in hidden]
    with suppress(OSError):
        found = (granted.stat() for granted, _ in _around(Path(path).resolve(), _READ, secrets))
        return {(status.st_dev, status.st_ino) for status in found}
    return set()


def _expand(patterns: str) -> list[str]:
    return [path for pattern in patterns.split() for path in glob(pattern)]  # noqa: PTH207


def _around(path: Path, rights: int, secrets: list[Path]) -> Iterator[tuple[Path, int]]:
    """Grants for `path` that leave out the secrets below it. Landlock can only allow, so it allows their siblings."""
    if path in secrets or not path.exists():
        return
    if not any(path in secret.parents for secret in secrets):
        yield path, rights
        return
    yield path, _READ_DIR
    for child in path.iterdir():
        if not child.is_symlink():
            yield from _around(child, rights, secrets)


def _restrict_files(grants: list[tuple[Path, int]]) -> None:
    version = landlock_version()
    handled = (1 << max(bits for since, bits in _RIGHTS_SINCE.items() if since <= version)) - 1
    attributes = struct.pack("QQQ", handled, 0, _ABSTRACT_SOCKETS_AND_SIGNALS if version >= _SCOPES_SINCE else 0)
    ruleset = _check(_libc.syscall(_CREATE_RULESET, attributes, ctypes.c_size_t(len(attributes)), 0))
    for path, rights in grants:
        descriptor = os.open(path, os.O_PATH)
        allowed = rights & handled & (~0 if path.is_dir() else _FILE_RIGHTS)
        _check(_libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0))
        os.close(descriptor)
    _check(_libc.syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _restrict_calls(calls: _Calls) -> None:
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, pretend, refuse = 0x7FFF0000, 0x50000, 0x50000 | errno.EACCES
    # Each is (operation, skip if true, skip if false, operand). Offsets: 0 the call, 4 its architecture, 16 its
    # first argument. Calls from 0x40000000 up are the same ones under x32 numbers.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, calls.audit_arch), (answer, 0, 0, refuse), (load, 0, 0, 0)]
    program += [(if_at_least, 0, 1, 0x40000000), (answer, 0, 0, refuse)]
    for numbers, verdict in ((calls.refused, refuse), (calls.ignored, pretend)):
        program += [step for number in numbers for step in ((if_equal, 0, 1, number), (answer, 0, 0, verdict))]
    # Unix sockets stay, since DataLoader workers and CUDA need them.
    program += [(if_equal, 0, 3, calls.socket), (load, 0, 0, 16), (if_equal, 1, 0, socket.AF_UNIX)]
    program += [(answer, 0, 0, refuse), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(22, 2, ctypes.addressof(header))  # PR_SET_SECCOMP, SECCOMP_MODE_FILTER


def _prctl(option: int, first: int, second: int = 0) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"cannot confine the worker: {os.strerror(ctypes.get_errno())}")
    return result
