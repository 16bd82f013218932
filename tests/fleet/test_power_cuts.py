"""Real daemons and commands run under strace, and all that they rely on must have been synced by then."""

import shutil
import subprocess
import sys
from collections import defaultdict

import pytest

from fedge_agent.job_folder import WORTH_SYNCING_SECONDS
from support.commands import command_line, eventually
from support.fleet import Fleet
from support.power_cut import Disk, read_calls, under_strace
from support.rollouts import ROUNDS, grow_trees, promote, until_running, write_table

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

MACHINES = ["coordinator", "agent"]
# No other message from an agent is as large as a piece of an update.
UPLOAD_BYTES = 8192
# Checked or made again after a restart. So is all that has a dot in front: a draft, or a model that is being fetched.
TEMPORARY = {"work", "spool", "scratch", "fedge.db-shm"}
HASH = "a" * 64
LARGE_MODEL = {"size": 200_000}


class TracedFleet(Fleet):
    """A coordinator and the agent "agent". The commands and the daemon of each are recorded, in turn."""

    def __init__(self, folder):
        super().__init__(folder)
        shutil.rmtree(folder / "coordinator")
        self.records = {machine: [] for machine in MACHINES}

    def command(self, machine, *arguments):
        # strace holds the pipe too, so this returns only once the record is whole.
        done = subprocess.run(self._traced(machine, *arguments), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def start(self, name):
        with self.log_file(name).open("ab") as log:
            self.processes[name] = subprocess.Popen(self._traced(name, "run", "--metrics", "off"), stderr=log)

    def stop(self, name):
        super().stop(name)
        _, record = self.records[name][-1]
        eventually(lambda: f"\n{self.processes[name].pid:<5} +++ exited" in record.read_text())

    def _traced(self, machine, verb, *arguments):
        record = self.folder / f"{machine}-{len(self.records[machine])}.strace"
        self.records[machine].append((verb, record))
        command = command_line(f"fedge-{machine}", verb, *arguments, "--state-dir", self.folder / machine)
        return ["setpriv", "--pdeathsig", "TERM", *under_strace(record), *command]


class Life:
    """All that was recorded of each machine, and the ids of the two jobs that the rules name."""

    def __init__(self, fleet, long_job, private_job):
        self.folder, self.long_job, self.private_job = fleet.folder, long_job, private_job
        self._calls = {
            machine: [(verb, read_calls(record)) for verb, record in records]
            for machine, records in fleet.records.items()
        }

    def moments(self, machine):
        """The command, its next call (None at its end), and the disk just before that."""
        disk = Disk(self.folder)
        for verb, calls in self._calls[machine]:
            for call in calls:
                yield verb, call, disk
                disk.apply(call)
            yield verb, None, disk

    def calls(self, machine, *kinds):
        return ((call, disk) for _, call, disk in self.moments(machine) if call and call.kind in kinds)

    def uploads(self):
        """The agent's disk, each time that it sends a piece of an update."""
        sends = self.calls("agent", "send")
        return (disk for call, disk in sends if call.is_to_the_network and call.result >= UPLOAD_BYTES)

    def is_lasting(self, path):
        parts = path.relative_to(self.folder).parts if path.is_relative_to(self.folder) else ()
        return bool(parts) and not any(part in TEMPORARY or part.startswith(".") for part in parts)

    def lasting(self, disk):
        return list(filter(self.is_lasting, disk.below(self.folder)))


@pytest.fixture(scope="module")
def life(tmp_path_factory):
    with TracedFleet(tmp_path_factory.mktemp("traced").resolve()) as fleet:
        fleet.command("coordinator", "init", "--host", "127.0.0.1", "--port", fleet.port)
        fleet.start("coordinator")
        eventually(lambda: fleet.fedge("agent", "list", status=None).returncode == 0)
        token = fleet.client.call("CreateToken", role="agent", uses=1, ttl_seconds=600)["token"]
        dataset = write_table(fleet.site("agent", sleep=WORTH_SYNCING_SECONDS), "agent")
        fleet.command("agent", "join", token, "--name", "agent", "--dataset", f"data={dataset}")
        fleet.command("agent", "approve", HASH)
        fleet.start("agent")

        # It comes first and keeps nothing, so that no other sync makes up for one that it lacks.
        long_job = fleet.submit(rounds=1, agents={"min": 1}, params=LARGE_MODEL)
        fleet.finish(long_job)
        fleet.site("agent")
        private = {"private": ["bias"], "keep": 1}
        private_job = fleet.submit(rounds=3, agents={"min": 1}, params=LARGE_MODEL, model=private)
        fleet.finish(private_job)

        (dataset / "site.json").unlink()
        grow_trees(fleet)
        for which in (ROUNDS - 1, ROUNDS):
            until_running(fleet, "model", promote(fleet, "model", which), "agent")
        fleet.stop("agent")
        fleet.stop("coordinator")
        fleet.command("coordinator", "backup", fleet.folder / "backup.tar")
        fleet.command("coordinator", "restore", fleet.folder / "backup.tar")
    return Life(fleet, long_job, private_job)


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ("coordinator", {"format", "authority.toml", "admin.toml", "coordinator.toml", "backup.tar", "blobs"}),
        ("agent", {"format", "identity.toml", "agent.toml", "3", "current.onnx", "previous.onnx"}),
    ],
)
def test_what_is_renamed_into_place_is_whole(life, machine, expected):
    placed = set()
    for call, disk in life.calls(machine, "rename"):
        source, target = call.paths
        if life.is_lasting(target) and not life.is_lasting(source):
            assert disk.unsynced_in(source) == [], f"renamed to {target}"
            placed.add(target.name)
    assert placed >= expected


@pytest.mark.parametrize("machine", MACHINES)
def test_a_thread_syncs_what_it_has_placed_or_committed_before_it_tells_anyone(life, machine):
    """A thread tells the event loop as it tells the network: by a call that sends."""
    promised, checked = defaultdict(set), set()
    for call, disk in life.calls(machine, "rename", "link", "write", "send"):
        # Another thread may begin its commit before this one has told of its own.
        if call.kind == "write" and call.path.name == "fedge.db-wal" and not disk.lost([call.path]):
            for paths in promised.values():
                paths.discard(call.path)
        if call.kind == "send":
            paths = [each for path in promised.pop(call.thread, ()) for each in disk.below(path)]
            assert disk.lost(paths) == []
            checked.update(path.name for path in paths)
        elif life.is_lasting(call.path) and (call.kind != "write" or call.path.name == "fedge.db-wal"):
            promised[call.thread].add(call.path)
    assert checked >= {"coordinator": {"fedge.db-wal", "3-model"}, "agent": {"3", "current.onnx"}}[machine]


@pytest.mark.parametrize("machine", MACHINES)
def test_all_that_a_command_leaves_is_synced(life, machine):
    ended = []
    for verb, call, disk in life.moments(machine):
        if not call:
            assert disk.lost(life.lasting(disk)) == [], f"after {verb}"
            ended.append(verb)
    assert ended == {"coordinator": ["init", "run", "backup", "restore"], "agent": ["join", "approve", "run"]}[machine]


def test_a_key_is_synced_before_the_token_is_spent_on_it(life):
    key = life.folder / "agent" / "identity.toml.pending"
    joining = ((call, disk) for verb, call, disk in life.moments("agent") if verb == "join" and call)
    disk = next(disk for call, disk in joining if call.is_to_the_network)
    assert disk.lost([key]) == []


def test_a_file_is_synced_before_the_commit_that_names_it(life):
    folder, named = life.folder / "coordinator" / "blobs", set()
    for call, disk in life.calls("coordinator", "write"):
        if call.path.name == "fedge.db-wal":
            files = [path for path in disk.below(folder) if path.parent.parent == folder]
            in_this_page = [path for path in files if str(path.relative_to(folder)) in call.arguments]
            assert disk.lost(in_this_page) == []
            named.update(in_this_page)
    assert named >= {folder / life.private_job / f"{number}-model" for number in range(4)}
    assert named >= set(folder.glob("*/*"))


def test_a_file_goes_only_once_the_commit_that_drops_it_is_synced(life):
    log = life.folder / "coordinator" / "fedge.db-wal"
    # By thread, since another may begin its commit while this one removes the file.
    unsynced, lost = set(), []
    for call, disk in life.calls("coordinator", "write", "remove"):
        if not disk.lost([log]):
            unsynced.clear()
        if call.kind == "write" and call.path == log:
            unsynced.add(call.thread)
        elif call.kind == "remove" and call.path.match("coordinator/blobs/*/*"):
            lost.append(call.thread in unsynced)
    assert lost and not any(lost)


def test_kept_state_is_synced_before_its_update_is_sent(life):
    folder, newest = life.folder / "agent" / "kept" / life.private_job, set()
    for disk in life.uploads():
        if disk.below(life.folder / "agent" / "work" / life.private_job):
            kept = disk.below(folder)[1:]
            assert disk.lost(kept) == []
            newest.add(max((path.name for path in kept), default=None))
    assert newest == {"1", "2", "3"}


def test_long_work_is_synced_before_it_is_sent(life):
    disk = next(life.uploads())
    saved = disk.below(life.folder / "agent" / "work" / life.long_job / "results")[1:]
    assert {path.suffix for path in saved} == {"", ".result"}
    assert disk.lost(saved) == []


def disk_after(folder, *steps):
    """For what this fleet never does. The steps are lines of Python, which know `folder`."""
    script = "\n".join([f"import pathlib; folder = pathlib.Path({str(folder)!r})", *steps])
    subprocess.run([*under_strace(folder / "record"), sys.executable, "-c", script], capture_output=True, check=True)
    disk = Disk(folder)
    for call in read_calls(folder / "record"):
        disk.apply(call)
    return disk


def test_an_approval_that_a_cluster_withdraws_does_not_come_back(tmp_path):
    steps = [f"policy.approve(folder, {HASH!r})", f"policy.withdraw_approval(folder, {HASH!r})"]
    disk = disk_after(tmp_path, "from fedge.worker import policy", *steps)
    assert not disk.would_return(tmp_path / "approved" / HASH)


def test_a_large_blob_from_memory_is_synced_like_one_from_a_file(tmp_path):
    imports = ["from fedge.blob import Blob", "from fedge_coordinator.store.blobs import BlobStore"]
    disk = disk_after(tmp_path, *imports, "BlobStore(None, folder).save('job', 0, {'schema': Blob.of(bytes(2**20))})")
    assert disk.lost([tmp_path / "blobs" / "job" / "0-schema"]) == []
