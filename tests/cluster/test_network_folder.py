"""A coordinator does not live on a network file system, but can be got off one."""

import os
import shutil
import subprocess

import pytest

from fedge.daemon.state import network_file_system, prepare_state_dir
from support.commands import eventually, run
from support.fleet import Fleet


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("nfs server:/export", "nfs"),
        ("nfs4 server:/export", "nfs4"),
        ("cifs //server/share", "cifs"),
        ("fuse.glusterfs server:volume", "glusterfs"),
        ("fuse mountpoint-s3", "mountpoint-s3"),
        ("fuse sshfs#me@server:", "sshfs"),
        ("ext4 /dev/nfs", None),
        ("tmpfs nfs", None),
        ("fuse.gocryptfs /srv/secret", None),
    ],
)
def test_a_mount_is_known_by_its_device(tmp_path, source, kind):
    device = tmp_path.stat().st_dev
    (tmp_path / "mounts").write_text(
        "1 0 999:1 / / rw - nfs server:/root rw\n"
        f"2 1 {os.major(device)}:{os.minor(device)} / /a\\040-\\040b rw shared:1 - {source} rw\n"
    )
    assert network_file_system(tmp_path / "not/yet", tmp_path / "mounts") == kind
    assert network_file_system(tmp_path, tmp_path / "no such file") is None


@pytest.fixture
def share(tmp_path):
    """A real mount of the folder `served`, which the kernel knows by a network file system's name."""
    if not (shutil.which("bindfs") and os.access("/dev/fuse", os.W_OK) and os.geteuid() == 0):
        pytest.skip("needs root, /dev/fuse and bindfs")
    (tmp_path / "served").mkdir()
    (share := tmp_path / "a - share").mkdir()
    with subprocess.Popen(["bindfs", "-f", "-o", "subtype=sshfs", tmp_path / "served", share]) as server:
        try:
            eventually(share.is_mount, 10)
            yield share
        finally:
            server.terminate()


@pytest.mark.cluster
def test_it_is_refused_at_init_restore_and_run_but_can_be_backed_up_and_moved(share, tmp_path):
    with Fleet(tmp_path) as fleet:
        (tmp_path / "coordinator").rename(tmp_path / "served/old")
        (tmp_path / "link").symlink_to(share)
        run("fedge-coordinator", "backup", share / "backup.tar", "--state-dir", share / "old")
        for *command, folder in (
            ("init", "--host", "x", share / "new/deeper"),
            ("restore", share / "backup.tar", tmp_path / "link/new"),
            ("run", "--metrics", "off", share / "old"),
        ):
            said = run("fedge-coordinator", *command, "--state-dir", folder, status=2, timeout=60).stderr
            assert "is on a network file system" in said and "local disk" in said
        assert not (share / "new").exists()
        run("fedge-coordinator", "restore", share / "backup.tar", "--state-dir", tmp_path / "restored")
        shutil.move(share / "old", tmp_path / "coordinator")
        fleet.start("coordinator")
        assert fleet.json("job", "list") == []
    prepare_state_dir(share / "device", "agent")
