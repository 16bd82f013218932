"""The commands, as a user types them."""

import json
import os
import signal
import stat
import subprocess

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.commands import command_line, eventually, run
from support.jobs import write_job


def test_the_demo_leaves_a_good_model_and_nothing_else(tmp_path):
    from sklearn.datasets import load_digits

    (scratch := tmp_path / "tmp").mkdir()
    done = json.loads(run("fedge", "demo", "--out", tmp_path, "--json", env={"TMPDIR": str(scratch)}).stdout)
    assert done["accuracy"] >= 0.95 and not list(scratch.glob("fedge*"))
    pixels, labels = load_digits(return_X_y=True)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": np.float32(pixels / 16)})
    assert (scores.argmax(1) == labels).mean() > 0.95
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert (metadata["fedge.job"], metadata["fedge.round"]) == (done["id"], str(done["round"]))
    assert json.loads(metadata["fedge.metrics"]) == done["rounds"][-1]["metrics"]
    assert not any(text in (tmp_path / "model.onnx").read_bytes() for text in (b"/tmp", b".py", b"site-packages"))


@pytest.mark.slow
def test_the_demo_cleans_up_on_ctrl_c(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    # A shell that starts the tests in the background has them ignore SIGINT, and the demo would inherit that.
    command = ["env", "--default-signal=INT", *command_line("fedge", "demo")]
    demo = subprocess.Popen(command, env=environment, cwd=tmp_path, stderr=subprocess.PIPE)
    eventually(lambda: len(psutil.Process(demo.pid).children(recursive=True)) >= 7)
    started = psutil.Process(demo.pid).children(recursive=True)
    demo.send_signal(signal.SIGINT)
    assert b"Traceback" not in demo.communicate(timeout=30)[1] and demo.returncode == 130
    assert not psutil.wait_procs(started, timeout=10)[1] and not list(tmp_path.glob("fedge*"))


def test_a_new_job_passes_check_and_a_broken_one_shows_everything(tmp_path):
    run("fedge", "new", tmp_path / "my job")
    check = ("fedge", "check", tmp_path / "my job", "--dataset", f"digits={tmp_path}/my job/data")
    checked = json.loads(run(*check, "--json").stdout)
    assert checked["name"] == "my-job" and checked["metrics"]["accuracy"] > 0.8
    task = tmp_path / "my job" / "task.py"
    task.write_text(task.read_text().replace('"pixels"', '"pixles"'))
    error = run(*check, status=1).stderr
    assert "KeyError at task.py:15" in error and "pixles" in error


def test_a_device_joins_with_a_token_once(fleet, tmp_path):
    token = fleet.fedge("token", "create").stdout
    assert len(token.split()) == 1
    options = ("--state-dir", tmp_path / "pi", "--name", "pi", "--dataset", f"data={tmp_path}", "--label", "site=north")
    run("fedge-agent", "join", "-", *options, input=token)
    for secret in ("pi/identity.toml", "coordinator/admin.toml", "coordinator/authority.toml"):
        assert stat.S_IMODE((tmp_path / secret).stat().st_mode) == 0o600
    (tmp_path / "token").write_text(token)
    again = run("fedge-agent", "join", tmp_path / "token", "--state-dir", tmp_path / "other", status=1)
    assert "already been used" in again.stderr
    assert "already joined as pi" in run("fedge-agent", "join", token, *options, status=2).stderr

    run("fedge-coordinator", "init", "--state-dir", tmp_path / "coordinator", "--host", "elsewhere")
    assert "not running" in run("fedge-agent", "status", *options[:2], status=1).stdout
    fleet.start("pi")
    fleet.wait_until_online("pi")
    assert fleet.json("agent", "show", "pi")["labels"] == {"site": "north"}
    assert "connected, and idle" in run("fedge-agent", "status", *options[:2]).stdout
    findings = json.loads(run("fedge-agent", "doctor", *options[:2], "--json", status=None).stdout)
    assert {each["check"] for each in findings if each["ok"]} >= {"address", "tls", "clock", "datasets", "disk", "cuda"}

    for daemon, folder in (("fedge-agent", "pi"), ("fedge-coordinator", "coordinator")):
        assert "already running" in run(daemon, "run", "--state-dir", tmp_path / folder, status=1).stderr
    assert fleet.stop("pi") == 0
    eventually(lambda: fleet.json("agent", "list")[0]["state"] == "offline")
    assert fleet.stop("coordinator") == 0
    assert "connection refused" in fleet.fedge("agent", "list", status=1).stderr
    assert "FAIL address" in run("fedge-agent", "doctor", *options[:2], status=1).stdout
    renewal = run("fedge-agent", "renew", *options[:2], "--json", status=1)
    assert json.loads(renewal.stdout)["code"] == "connection_refused"


def test_submit_wait_and_export_from_first_weights(trio, tmp_path):
    job = write_job(tmp_path / "warm", model={"weights": "init.safetensors"})
    save_file({"weight": torch.full((1, 4), 10.0), "bias": torch.ones(1)}, job / "init.safetensors")
    (job / "patients.csv").write_text("private")
    done = trio.fedge("job", "submit", job, "--wait", "--json")
    assert json.loads(done.stdout)["state"] == "completed" and "patients.csv" in done.stderr
    assert "warm" in trio.fedge("job", "list").stdout and "warm" in trio.fedge("model", "list").stdout
    trio.fedge("model", "export", "warm", "-o", tmp_path / "out.safetensors")
    assert load_file(tmp_path / "out.safetensors")["weight"].tolist() == [[12] * 4]
    assert "up to 2" in trio.fedge("model", "export", "warm", "-o", tmp_path / "x", "--round", 9, status=2).stderr
    assert not list(tmp_path.glob("*x")) and not list(tmp_path.glob(".x*"))


@pytest.mark.parametrize("is_shared", [False, True])
def test_exception_text_and_output_stay_on_the_device_unless_shared(trio, tmp_path, is_shared):
    code = """
    class Job(Adder):
        def dataset(self, path, split):
            print("row of Alice \\x1b[2J")
            raise ValueError("cannot parse Alice")
    """
    trio.configure("a", share_logs=is_shared)
    job = write_job(tmp_path / "broken", code, agents={"min": 1, "per_round": 1, "select": {}})
    failed = trio.fedge("job", "submit", job, "--wait", status=1)
    told = failed.stdout + trio.fedge("job", "logs", "broken").stdout
    assert "data fault: reading it raised ValueError at task.py:4" in told and "\x1b" not in told
    assert ("cannot parse Alice" in told, "row of Alice" in told) == (is_shared, is_shared)
    assert "cannot parse Alice" in trio.log("a")
    trio.configure("a", share_logs=None)


def test_abort_stops_the_workers(trio):
    for name in "abc":
        (trio.data(name) / "gate").touch()
    job = trio.submit()
    trio.until_reason(job, "0 of 3 updates in; waiting for a, step 1 of 2")
    assert trio.json("job", "abort", job)["state"] == "aborted"
    eventually(lambda: not any(map(trio.workers, "abc")), 5)
    for name in "abc":
        (trio.data(name) / "gate").unlink()
    assert "is aborted" in trio.fedge("job", "resume", job, status=1).stderr
    trio.fedge("job", "watch", job, status=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["job", "show", "nothing"], "there is no job 'nothing'"),
        (["agent", "show", "aa"], "did you mean 'a'"),
        (["token", "create", "--ttl", "soon"], "not a duration"),
        (["token", "create", "--role", "root"], "no role 'root'"),
        (["job", "submit", "/nowhere"], "no job.toml"),
        (["job", "list", "--profile", "/nowhere"], "no profile"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_one_json_value(trio, arguments, words):
    done = trio.fedge(*arguments, "--json", status=2)
    assert words in json.loads(done.stdout)["error"] and len(done.stderr.splitlines()) == 1
