"""From `fedge model promote` to a prediction on a device, with real daemons."""

import os
import pty
import stat
import subprocess
from contextlib import suppress

import numpy as np
import pytest
from sklearn.metrics import log_loss

import fedge
from fedge.blob import Blob
from fedge.errors import BadInput
from support.commands import command_line, eventually
from support.fleet import Fleet
from support.rollouts import (
    ROUNDS,
    add_devices,
    grow_trees,
    held_out,
    promote,
    served_round,
    show,
    until_decided,
    until_running,
)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The device a trains, and "screen" has no data at all."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start("coordinator")
        add_devices(fleet, "a")
        fleet.enrol("screen", {})
        fleet.start("screen")
        fleet.job = grow_trees(fleet)
        fleet.wait_until_online("screen")
        yield fleet


def test_promotion_canary_and_rollback(fleet):
    first = fleet.json("model", "promote", "trees", "--round", "8", "--wait")
    assert first["progress"]["running"] == 2
    predictor, (features, labels) = fedge.Predictor("trees", state_dir=fleet.folder / "a"), held_out("a")
    devices, current = show(fleet, "trees")["devices"], fleet.folder / "screen/models/trees/current.onnx"
    assert devices["a"]["score"] == pytest.approx(log_loss(labels, predictor.predict(features)), rel=1e-5)
    assert devices["a"]["score"] == pytest.approx(fleet.job["rounds"][7]["metrics"]["loss"], rel=1e-5)
    assert (devices["screen"]["score"], devices["screen"]["reason"]) == (None, "not scored: it lacks the dataset")
    assert Blob.from_file(current).digest == first["versions"][0]["hash"]

    worse = fleet.fedge("model", "promote", "trees", "--round", "1", "--canary", "10%", "--wait", status=1).stdout
    losses = [f"{fleet.job['rounds'][index]['metrics']['loss']:.4g}" for index in (7, 0)]
    assert f"version 2 was rolled back: on 1 device, loss went from {losses[0]} to {losses[1]} over 300" in worse
    assert "previous.onnx" not in {path.name for path in (fleet.folder / "a/models/trees").iterdir()}

    before = predictor.predict(features)
    better = fleet.json("model", "promote", "trees", "--round", "last", "--canary", "10%", "--wait")
    assert [version["state"] for version in better["versions"]] == ["superseded", "rolled_back", "live"]
    assert log_loss(labels, predictor.predict(features)) < log_loss(labels, before)
    assert served_round(fleet, "screen", "trees") == ROUNDS

    # With nothing left to download, it must come from the device's own disk.
    fleet.configure("a", daily_bytes=0)
    assert "Version 1 of trees is live" in fleet.fedge("model", "rollback", "trees").stdout
    until_running(fleet, "trees", 1, "a", "screen")
    np.testing.assert_array_equal(predictor.predict(features), before)
    fleet.configure("a", daily_bytes=None)
    eventually(lambda: len(list(current.parent.glob("v*"))) == 1)
    actions = [entry["action"] for entry in fleet.client.call("ReadAudit", limit=6)]
    events = ["promote", "promote", "canary failed", "promote", "canary passed", "rollback"]
    assert actions == [f"model {event}" for event in events]

    shown, listed = fleet.fedge("model", "show", "trees").stdout, fleet.fedge("model", "list").stdout
    assert all(first["versions"][0]["hash"][:12] in text for text in (shown, listed)) and "screen" in shown
    shared = {path.name for path in (fleet.folder / "a").rglob("*") if not path.is_symlink() and _is_shared(path)}
    assert {name.partition("-")[0] for name in shared} - {"agent.toml"} == {"models", "trees", "v1", "model.onnx"}


def _is_shared(path):
    return path.stat().st_mode & (stat.S_IROTH | stat.S_IXOTH) and all(
        parent.stat().st_mode & stat.S_IXOTH for parent in path.parents if "models" in parent.parts
    )


def test_bad_promotions_are_refused_with_the_next_step(fleet):
    refusals = {
        "did you mean 'trees'": {"job": "tres"},
        "a number up to 16": {"which": 17},
        "not a valid name": {"name": "../keys"},
        "did you mean 'accuracy'": {"metric": "acuracy"},
        "--int8 is for networks": {"int8": True},
        "tolerance": {"tolerance": -1},
        "max_slowdown": {"max_slowdown": float("nan")},
    }
    for words, given in refusals.items():
        with pytest.raises(BadInput, match=words):
            promote(fleet, **{"name": "bad", **given})
    with pytest.raises(BadInput, match="no model 'bad' has been promoted"):
        show(fleet, "bad")


@pytest.mark.slow
def test_the_progress_view_on_a_terminal(fleet):
    ours, theirs = pty.openpty()
    command = command_line("fedge", "model", "promote", "trees", "--name", "drawn", "--canary", "10%", "--wait")
    environment = os.environ | {"FEDGE_PROFILE": str(fleet.profile), "TERM": "xterm"}
    with subprocess.Popen(command, env=environment, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        drawn = b""
        # A terminal's end of file is an error.
        with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:
            while data := terminal.read(4096):
                drawn += data
    assert process.returncode == 0
    assert all(
        words in drawn.decode() for words in ("━", "0 of 1 canaries in; waiting for a", "Its devices: 2 running")
    )


@pytest.mark.slow
def test_waiting_for_a_version_that_selects_nobody_fails(fleet):
    promote(fleet, "narrow")
    until_running(fleet, "narrow", 1, "a")
    nowhere = ("--name", "narrow", "--select", "site=nowhere", "--wait")
    assert "It selects no device yet" in fleet.fedge("model", "promote", "trees", *nowhere, status=1).stdout


def test_privacy_keeps_a_canarys_scores_on_the_device(fleet):
    def canary(which):
        promote(fleet, "discreet", which, canary=0.1)
        return until_decided(fleet, "discreet"), show(fleet, "discreet")["devices"]["a"]

    fleet.configure("a", privacy={"secure_aggregation": True})
    until_running(fleet, "discreet", promote(fleet, "discreet", 8), "a")
    version, device = canary(1)
    assert (version["state"], device["score"]) == ("rolled_back", None)
    assert "1 of 1 that keep their scores found its loss worse" in version["reason"]
    fleet.configure("a", privacy={"max_epsilon": 1})
    version, device = canary(2)
    assert (version["state"], device["canary"]["is_worse"]) == ("live", None)
    assert "differential privacy" in device["canary"]["reason"]
    fleet.configure("a", privacy=None)
