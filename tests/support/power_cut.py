"""What a power cut would leave at each moment of a process's life, worked out from strace's record of its calls.

It assumes no more than POSIX promises: a file's data lasts once the file is synced, and a name once its folder is.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

_KINDS = {
    "open": ["open", "openat"],
    "mkdir": ["mkdir", "mkdirat"],
    "write": ["write", "writev", "pwrite64", "pwritev", "pwritev2", "truncate", "ftruncate", "fallocate"],
    "chmod": ["chmod", "fchmod", "fchmodat"],
    "sync": ["fsync", "fdatasync"],
    "rename": ["rename", "renameat", "renameat2"],
    "link": ["link", "linkat"],
    "symlink": ["symlink", "symlinkat"],
    "remove": ["unlink", "unlinkat", "rmdir"],
    "send": ["sendto", "sendmsg"],
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}
_CALL = re.compile(r"(\d+) +(\w+)\((.*)\) += (\d+)")
_UNFINISHED, _RESUMED = " <unfinished ...>", re.compile(r"\d+ +<\.\.\. \w+ resumed>(.*)")
_DESCRIPTOR = re.compile(r"\d+<([^>]*)>")
# A name, after the folder that it is relative to, if any.
_NAME = re.compile(r'(?:\w+<([^>]*)>, )?"([^"]*)"')


def under_strace(record):
    """The start of a command line. The command stays its caller's child, and a database page is recorded whole."""
    calls = ",".join(f"?{name}" for name in _KIND_OF)
    options = ["--daemonize", "--follow-forks", "--seccomp-bpf", "--decode-fds=all"]
    return ["strace", *options, "--string-limit=4200", f"--trace={calls}", f"--output={record}"]


@dataclass(frozen=True)
class Call:
    thread: int
    kind: str
    paths: tuple[Path, ...]
    arguments: str
    result: int

    @property
    def path(self):
        return self.paths[-1]

    @property
    def is_to_the_network(self):
        return self.kind == "send" and str(self.path).startswith("TCP")


def read_calls(record):
    """Those that succeeded, in the order in which they returned."""
    calls = []
    for found in filter(None, map(_CALL.match, _whole_lines(record))):
        thread, name, arguments, result = found.groups()
        kind, descriptor = _KIND_OF[name], _DESCRIPTOR.match(arguments)
        if descriptor and kind in ("write", "sync", "send"):
            paths = (Path(descriptor[1]),)
        else:
            paths = tuple(Path(*parts) for parts in _NAME.findall(arguments)) or (Path(descriptor[1]),)
        if kind == "write" and not paths[0].is_absolute():
            kind = "send"
        calls.append(Call(int(thread), kind, paths, arguments, int(result)))
    return calls


def _whole_lines(record):
    """strace breaks a call's line in two when another thread's comes between."""
    begun = {}
    for line in record.read_text().splitlines():
        thread = line.partition(" ")[0]
        if line.endswith(_UNFINISHED):
            begun[thread] = line.removesuffix(_UNFINISHED)
        elif resumed := _RESUMED.match(line):
            yield begun.pop(thread) + resumed[1]
        else:
            yield line


@dataclass(eq=False)
class _Node:
    """A file, a folder or a symbolic link."""

    is_synced: bool = True
    names: dict = field(default_factory=dict)
    synced_names: dict = field(default_factory=dict)
    mode: str | None = None
    points_to: Path | None = None


class Disk:
    """All that the calls do within `root`, which they find empty."""

    def __init__(self, root):
        self.root, self._top = root, _Node()

    def apply(self, call):
        if not call.path.is_relative_to(self.root):
            return
        node, folder, name = self._find(call.path), self._find(call.path.parent), call.path.name
        match call.kind:
            case "open" if not node and "O_CREAT" in call.arguments:
                folder.names[name] = _Node()
            case "open" if node and "O_TRUNC" in call.arguments:
                node.is_synced = False
            case "mkdir":
                folder.names[name] = _Node()
            case "write" if node:
                node.is_synced = False
            case "chmod" if node and (mode := call.arguments.split()[-1]) != node.mode:
                node.is_synced, node.mode = False, mode
            case "sync" if node:
                node.is_synced, node.synced_names = True, dict(node.names)
            case "rename":
                folder.names[name] = self._find(call.paths[0].parent).names.pop(call.paths[0].name)
            case "link":
                folder.names[name] = self._find(call.paths[0])
            case "symlink":
                folder.names[name] = _Node(points_to=call.paths[0])
            case "remove" if node:
                del folder.names[name]

    def below(self, path):
        """That path and all within it, if it exists."""
        if not (node := self._find(path)):
            return []
        return [path, *(each for name in node.names for each in self.below(path / name))]

    def lost(self, paths):
        """Those that a power cut might take away or tear, or whose link it might leave pointing at such a one."""
        return [path for path in paths if not self._would_last(path)]

    def unsynced_in(self, path):
        """What would be torn or missing in that file or folder, even if its own name lasted."""
        return [each for each in self.below(path) if not self._would_last(each, start=path)]

    def would_return(self, path):
        """Whether a power cut might undo its removal."""
        return path.name in self._find(path.parent).synced_names

    def _would_last(self, path, start=None):
        start = start or self.root
        node = self._find(start)
        for name in path.relative_to(start).parts:
            if name not in node.names or node.synced_names.get(name) is not node.names[name]:
                return False
            node = node.names[name]
        return self._would_last(path.parent / node.points_to) if node.points_to else node.is_synced

    def _find(self, path):
        if not path.is_relative_to(self.root):
            return None
        node = self._top
        for name in path.relative_to(self.root).parts:
            node = node and node.names.get(name)
        return node
