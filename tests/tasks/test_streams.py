"""Whole streams jobs, with providers in processes of their own."""

import json
import shutil
import subprocess
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from fedge import facts
from fedge.streams import Group
from fedge.tasks.streams.task import Streams
from fedge.worker.sandbox import confines_sockets
from fedge_admin.job_files import read_job
from fedge_admin.samples.streams import write_sample
from fedge_admin.simulation import simulate
from fedge_admin.starter import TEMPLATES
from fedge_agent import config, doctor
from support.commands import eventually

HAPT = Path(__file__).parents[3] / "shared/data/hapt/hapt.tar.bz2"
EXAMPLE = Path(__file__).parents[2] / "examples/hapt"

# Each round it adds its remote input to the weights, and counts which of the test's other sockets it can reach.
READER = """
from fedge.streams import Inputs, Remote, SystemFault

class Job(Adder):
    def train(self, model, data):
        model.bias.data += float(sum(block.data.sum() for block in Inputs(self.path).sensor(self.path / "a/b", "gyro")))
        reached = 0
        for path in self.params["others"]:
            try:
                reached += len(list(Remote(path, "a/b/gyro")))
            except SystemFault as error:
                assert "out of reach" in str(error)
        return {"reached": reached}
"""


@pytest.fixture
def provide():
    with ExitStack() as stack:

        def start(folder, socket):
            process = stack.enter_context(subprocess.Popen([sys.executable, EXAMPLE / "provider.py", folder, socket]))
            stack.callback(process.kill)
            eventually(lambda: doctor._remote("gyro", socket).ok)
            return process

        yield start


@pytest.mark.slow
def test_the_template_learns_its_sample_and_its_export_takes_raw_windows(tmp_path):
    write_sample(tmp_path / "data")
    result = simulate(TEMPLATES / "streams", tmp_path / "data", agents=2, workers=1, out=tmp_path / "out", quiet=True)
    assert result["state"] == "completed", result["reason"]
    assert result["rounds"][-1]["metrics"]["accuracy"] > 0.9
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    windows = [np.c_[np.full((64, 3), motion), np.sin(np.arange(64) * pitch)] for motion, pitch in ((0, 0.3), (1, 0.9))]
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert [classes[n] for n in session.run(None, {"input": np.float32(windows)})[0].argmax(1)] == ["idle", "worn"]


@pytest.mark.skipif(not confines_sockets(), reason="this kernel's Landlock does not control Unix sockets")
@pytest.mark.slow
def test_a_worker_reaches_only_its_datasets_sockets_even_after_they_restart(fleet, tmp_path, provide):
    (tmp_path / "own/a/b").mkdir(parents=True)
    np.save(tmp_path / "own/a/b/gyro.npy", [1, 2])
    named, others = tmp_path / "named", [tmp_path / "other", fleet.site("a") / "s"]
    first, *_ = [provide(tmp_path / "own", socket) for socket in (named, *others)]
    remote = {"data": {"gyro": str(named)}, "more": {"gyro": str(others[0])}}
    fleet.enrol("a", {"data": fleet.data("a"), "more": fleet.site("more")}, remote=remote)
    fleet.start("a")
    job = fleet.submit(READER, agents={"min": 1}, params={"others": list(map(str, others))}, rounds=10_000)
    fleet.until(job, lambda view: view["rounds"])
    fleet.fedge("job", "pause", job)
    first.kill(), first.wait()
    assert "start its provider" in doctor._remote("gyro", named).detail
    provide(tmp_path / "own", named)
    done = len(fleet.show(job)["rounds"])
    fleet.fedge("job", "resume", job)
    fleet.until(job, lambda view: len(view["rounds"]) > done + 1)
    fleet.fedge("job", "abort", job)
    rounds = fleet.show(job)["rounds"]
    assert {record["metrics"]["train_reached"] for record in rounds} == {0}
    assert not any(record["rejected"] for record in rounds[done + 1 :])
    assert fleet.weights(job)["bias"] == 3 * rounds[-1]["round"]


def test_a_subclass_advances_a_channel_of_its_own(tmp_path):
    class Calibrated(Streams):
        params = {"inputs": ["x"], "window": 8}

        def channels(self, inputs, recording):
            return super().channels(inputs, recording) | {"zero": Group({"zero": inputs.sensor(recording, "zero")})}

        def read(self, step, channels):
            return {"x": step.rows("x") - (channels["zero"].step or next(channels[1]))["zero"]}

    np.save(tmp_path / "x.npy", np.arange(20) + 100)
    np.save(tmp_path / "zero.npy", [100])
    (tmp_path / "labels.csv").write_text("0,7,b\n10,19,A\n")
    task = Calibrated()
    task.schema = facts.decode(facts.encode(task.describe(tmp_path)))
    windows, targets = task.dataset(tmp_path, "train").tensors
    assert windows[..., 0].tolist() == [list(range(8)), list(range(10, 18))] and targets.tolist() == [1, 0]
    assert task.dataset(tmp_path, "test") is None


def test_remote_inputs_need_a_dataset():
    with pytest.raises(ValueError, match="did you mean 'motion'"):
        config.Config(datasets={"motion": "/data"}, remote={"moton": {"gyro": "/run/gyro"}})


@pytest.mark.slow
@pytest.mark.skipif(not HAPT.exists(), reason="needs the UCI HAPT data")
def test_activities_of_unseen_people_with_a_remote_gyroscope(fleet, tmp_path, provide):
    with tarfile.open(HAPT, "r|bz2") as archive:
        archive.extractall(tmp_path / "raw")
    subprocess.run([sys.executable, EXAMPLE / "prepare.py", tmp_path / "raw/RawData", tmp_path / "own"], check=True)
    for own in sorted((tmp_path / "own").iterdir()):
        shutil.copytree(own, fleet.data(own.name), ignore=shutil.ignore_patterns("gyro.*"))
        provide(own, socket := tmp_path / f"{own.name}.sock")
        fleet.enrol(own.name, {"hapt": fleet.data(own.name)}, remote={"hapt": {"gyro": str(socket)}})
        fleet.start(own.name)
    files = read_job(EXAMPLE)
    rounds = fleet.finish(fleet.client.submit(files.bundle, files.weights)["id"], seconds=250)["rounds"]
    print(rounds[0]["metrics"], rounds[-1]["metrics"])
    assert rounds[0]["metrics"]["train_wait_seconds"] > 0 and len(rounds[-1]["agents"]) == 3
    assert rounds[-1]["metrics"]["accuracy"] >= 0.9
