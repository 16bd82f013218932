"""fedge.Predictor, on graphs whose answers are plain to see."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import fedge
from fedge.errors import BadInput
from support.commands import run

ROW = np.float32([[1, 2]])


def install(state, graph, name="net", **metadata):
    """As an agent does: a folder for the version, and then the link."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    onnx.helper.set_model_props(model, metadata)
    return switch(state, model.SerializeToString(), name)


def switch(state, data, name="net"):
    home = state / "models" / name
    (version := home / str(len(list(home.glob("*"))))).mkdir(parents=True)
    (version / "model.onnx").write_bytes(data)
    point_at(version)
    return version


def point_at(version):
    (link := version.parent / ".new").symlink_to(f"{version.name}/model.onnx")
    link.replace(version.parent / "current.onnx")


def times(factor):
    return f"g (float[batch, 2] x) => (float[batch, 2] y) <float k = {{{factor}.0}}> {{ y = Mul(x, k) }}"


def test_it_follows_a_promotion_and_a_rollback_and_outlives_a_broken_file(tmp_path, caplog):
    first = install(tmp_path, times(1), version="one")
    predictor = fedge.Predictor("net", state_dir=tmp_path)
    assert predictor.predict(ROW).tolist() == [[1, 2]]
    install(tmp_path, times(2), version="two")
    assert predictor.predict(ROW).tolist() == [[2, 4]] and predictor.metadata == {"version": "two"}
    switch(tmp_path, b"not a model")
    assert [predictor.predict(ROW).tolist() for _ in range(2)] == [[[2, 4]]] * 2 and len(caplog.records) == 1
    point_at(first)
    assert predictor.predict(ROW).tolist() == [[1, 2]]
    predictor.path.unlink()
    with pytest.raises(BadInput, match="there is no model 'net'"):
        predictor.predict(ROW)


def test_threads_get_whole_answers_that_never_go_back(tmp_path):
    install(tmp_path, times(1))
    predictor, started = fedge.Predictor("net", tmp_path, threads=1), threading.Barrier(5)

    def ask(number):
        seen = [1]
        started.wait()
        while seen[-1] < 10:
            factors = predictor.predict(ROW * number) / (ROW * number)
            assert factors[0, 0] == factors[0, 1] >= seen[-1]
            seen.append(factors[0, 0])
        return seen[-1]

    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(ask, range(1, 5))
        started.wait()
        for factor in range(2, 11):
            install(tmp_path, times(factor))
        assert list(answers) == [10] * 4


def test_several_inputs_go_by_order_or_name_and_mistakes_are_explained(tmp_path):
    graph = "g (uint8[batch, 2] a, float[batch, length] b) => (uint8[batch, 2] same, float[batch, length] minus)"
    install(tmp_path, graph + "{ same = Identity(a) \n minus = Neg(b) }")
    predict, a, b = fedge.Predictor("net", str(tmp_path)).predict, [[1, 255]], np.ones((1, 3))
    for answer in (predict(a, b), predict(a, b=b), predict(b=b, a=a), predict({"a": a, "b": b})):
        assert {name: array.tolist() for name, array in answer.items()} == {"same": a, "minus": [[-1] * 3]}
    mistakes = {
        r"takes a: uint8 \(batch, 2\); b: float32 \(batch, length\). It was given an array$": lambda: predict(a),
        "It was given an array, c": lambda: predict(a, c=b),
        "cannot hold these float64 values": lambda: predict([[0.5, 1]], b),
        "cannot hold these int64 values": lambda: predict([[256, 1]], b),
        "cannot hold these <U3 values": lambda: predict(a, "cat"),
        "this is no array": lambda: predict(a, [[1], [1, 2]]),
        r"not shape \(2,\); for one sample": lambda: predict(a[0], b),
        r"not shape \(1, 3\)$": lambda: predict(b, b),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(BadInput, match=words):
            mistake()
    with pytest.raises(BadInput, match=r"no model 'nte' in .*; it has net"):
        fedge.Predictor("nte", tmp_path)


def test_the_command_takes_arrays_for_a_task_of_ones_own(tmp_path):
    install(tmp_path, times(2))
    np.save(tmp_path / "one.npy", [3, 1])
    np.savez(tmp_path / "two.npz", features=[[1, 2], [5, 0]], labels=[1, 0])
    np.save(tmp_path / "wide.npy", [[1, 2, 3]])
    files = ("one.npy", "wide.npy", "two.npz")
    done = run("fedge-agent", "predict", "net", *files, "--state-dir", tmp_path, cwd=tmp_path, status=2)
    assert done.stdout.splitlines() == [
        "one.npy:1  largest at 0  y [6, 2]",
        "two.npz:1  largest at 1  y [2, 4]",
        "two.npz:2  largest at 0  y [10, 0]",
    ]
    assert "wide.npy has an array of shape (1, 3). The model takes x: float32 (batch, 2)" in done.stderr


def test_it_finds_the_users_agent_and_imports_no_torch(tmp_path, monkeypatch):
    install(tmp_path / "fedge" / "agent", times(3))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    code = """if True:
        import sys, fedge_agent.cli, fedge_admin.cli, fedge
        print({"numpy", "onnxruntime"} & sys.modules.keys())
        print(fedge.Predictor("net").predict([[1, 2]]), {"torch", "onnx", "grpc"} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n[[3. 6.]] set()\n"
