"""What a device keeps of jobs that have ended."""

import io
import os

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from fedge.worker.host import _recall
from fedge.worker.kept_file import RESIDUAL, Contents, KeptFile, RawTensor
from fedge.worker_messages import Request
from fedge_agent.leftovers import trim_ended_jobs
from support.damage import damaged

ALL = {"head.weight": b"private", "optimizer/w": b"momentum", RESIDUAL: b"left out"}


def kept_file(tensors):
    raw = {name: RawTensor("U8", [len(data)], memoryview(data)) for name, data in tensors.items()}
    KeptFile(raw, "work").write(file := io.BytesIO())
    return file.getvalue()


def recalled(path):
    with path.open("rb") as file:
        kept, is_in_step = _recall(Request("train"), {"kept": file})
    return {name: bytes(tensor.data) for name, tensor in kept.tensors.items()}, is_in_step


def test_residuals_go_at_once_and_all_but_private_tensors_after_three_more_jobs(tmp_path):
    shared = {name: ALL[name] for name in ("optimizer/w", RESIDUAL)}
    jobs = {"1": ALL, "2": shared, "3": {RESIDUAL: b"x"}, "old": ALL, "old-shared": shared, "paused": ALL}
    for age, (job, tensors) in enumerate(jobs.items()):
        (path := tmp_path / "kept" / job / "7").parent.mkdir(parents=True)
        path.write_bytes(kept_file(tensors))
        os.utime(path, (100 - age, 100 - age))
    for _ in range(2):
        trim_ended_jobs(tmp_path, unfinished={"paused"})
        assert {folder.name: recalled(folder / "7") for folder in (tmp_path / "kept").iterdir()} == {
            "1": ({"head.weight": b"private", "optimizer/w": b"momentum"}, True),
            "2": ({"optimizer/w": b"momentum"}, True),
            "3": ({}, True),
            "old": ({"head.weight": b"private"}, False),
            "paused": (ALL, True),
        }


def test_a_file_of_the_first_release_keeps_its_private_tensors(tmp_path):
    (path := tmp_path / "kept" / "j" / "7").parent.mkdir(parents=True)
    head = np.random.default_rng(0).normal(size=(700, 500))
    save_file({"head": head, RESIDUAL: np.ones(10**6, np.uint8)}, path)
    trim_ended_jobs(tmp_path, ())
    assert load_file(path).keys() == {"head"} and np.array_equal(load_file(path)["head"], head)


@settings(max_examples=300)
@given(damaged(kept_file(ALL)), st.sampled_from([[RESIDUAL], [RESIDUAL, "optimizer/w"]]))
def test_trimming_a_damaged_file_neither_hides_the_damage_nor_loses_what_was_sound(data, dropped):
    source, target = io.BytesIO(data), io.BytesIO()
    try:
        Contents.read(source).copy_without(dropped, source, target)
    except (ValueError, TypeError):
        return
    before, after = (KeptFile.read(each).tensors for each in (data, target.getvalue()))
    assert after == {name: tensor for name, tensor in before.items() if name not in dropped}
