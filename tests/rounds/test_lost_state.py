"""What a device has kept may be lost, damaged or from another round. The job must still end on the right model."""

import io
import shutil

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from fedge.worker.kept_file import KeptFile
from support.bowls import TRAIN, Bowl, bowl_run, distance, make_bowls, optimum
from support.in_process import Run

SITES = make_bowls("abc")


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 0x10
    path.write_bytes(data)


def leave_only(path, data):
    shutil.rmtree(path.parent)
    path.parent.mkdir()
    path.write_bytes(data)


# Each is given the file that the device should go on from, and one from an earlier round.
MISHAPS = {
    "lost": lambda path, earlier: shutil.rmtree(path.parent),
    "torn": lambda path, earlier: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "emptied": lambda path, earlier: path.write_bytes(b""),
    "a flipped bit": lambda path, earlier: flip(path, -5),
    "from an earlier round": lambda path, earlier: leave_only(path.with_name("2"), earlier),
    "from a later round": lambda path, earlier: leave_only(path.with_name("99"), path.read_bytes()),
    "of other work, under the right name": lambda path, earlier: path.write_bytes(earlier),
}


def after_mishap(run, mishap):
    earlier = run.play(2).kept_file("b").read_bytes()
    MISHAPS[mishap](run.play(5).kept_file("b"), earlier)
    return run.play()


@pytest.mark.parametrize(
    ("mishap", "is_secure"), [*((mishap, False) for mishap in MISHAPS), ("lost", True), ("a flipped bit", True)]
)
def test_scaffold_starts_its_controls_again_and_reaches_the_optimum(tmp_path, mishap, is_secure):
    tables = {"method": {"name": "scaffold"}, "privacy": {"secure_aggregation": is_secure}}
    run = after_mishap(bowl_run(tmp_path, SITES, rounds=40, **tables), mishap)
    assert distance(run, optimum(SITES)) < 1e-4
    assert {record["round"]: record["lost_state"] for record in run.records if "lost_state" in record} == {6: ["b"]}


class Counting(Bowl):
    """Its private tensor counts the rounds that it has trained in."""

    def model(self):
        model = super().model()
        model.register_buffer("rounds", model.weight.new_zeros(()))
        return model

    def train(self, model, data):
        model.rounds += 1
        return super().train(model, data)


@pytest.mark.parametrize(
    ("mishap", "counted"),
    [
        ("torn", 6),
        ("emptied", 5),
        ("a flipped bit", 6),
        ("from a later round", 6),
        ("from an earlier round", 3),
        ("lost", 1),
    ],
)
def test_readable_private_tensors_go_on_and_momentum_and_residuals_start_again(tmp_path, mishap, counted):
    train = TRAIN | {"momentum": 0.5, "keep_optimizer": True}
    tables = {"train": train, "model": {"private": ["rounds"]}, "transfer": {"compression": "auto"}}
    run = after_mishap(Run(tmp_path, Counting, SITES, rounds=6, **tables), mishap)
    assert [run.kept(agent)["rounds"] for agent in "ab"] == [6, counted]
    _, steepness, centre = (np.asarray(each) for each in SITES["b"])
    weight, momentum = run.weights(5)["weight"], 0
    for _ in range(TRAIN["steps"]):
        momentum = 0.5 * momentum + steepness * (weight - centre)
        weight = weight - TRAIN["lr"] * momentum
    np.testing.assert_allclose(run.kept("b")["optimizer/0/0/tensor/momentum_buffer"], momentum, atol=1e-4)


def test_stray_files_beside_what_is_kept_do_no_harm(tmp_path):
    run = bowl_run(tmp_path, SITES, method={"name": "scaffold"}).play(1)
    run.kept_file("a").with_name("7.bak").touch()
    run.kept_file("a").with_name("0").mkdir()
    assert run.play().contents() == bowl_run(tmp_path, SITES, method={"name": "scaffold"}).play().contents()


def test_state_and_records_of_the_first_release_are_gone_on_from_whole(tmp_path):
    tables = {"rounds": 4, "train": TRAIN | {"momentum": 0.5, "keep_optimizer": True}}
    run = bowl_run(tmp_path, SITES, **tables).play(2)
    for agent in SITES:
        safetensors.numpy.save_file(run.kept(agent), run.kept_file(agent))
    for record in run.records:
        del record["work"]
    assert run.play().contents() == bowl_run(tmp_path, SITES, **tables).play().contents()


TENSORS = {"head": np.arange(6, dtype="f4"), "scale": np.array(2.5), "optimizer/moment": np.ones((2, 2), "f2")}


def stamped():
    KeptFile(KeptFile.read(safetensors.numpy.save(TENSORS)).tensors, "work").write(file := io.BytesIO())
    return file.getvalue()


@given(st.data())
def test_a_damaged_file_gives_only_tensors_that_are_as_they_were(data):
    whole = bytearray(stamped())
    place = data.draw(st.integers(0, len(whole) - 1))
    whole[place] ^= 1 << data.draw(st.integers(0, 7))
    found = KeptFile.read(data.draw(st.sampled_from([bytes(whole), stamped()[:place]])))
    assert all(tensor.data == TENSORS[name].tobytes() for name, tensor in found.tensors.items())
    assert not found.is_whole or found.tensors.keys() == TENSORS.keys()
