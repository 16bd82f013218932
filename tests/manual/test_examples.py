"""Every example, on its real data. tests/methods/test_entry_points.py runs the one that is not a job."""

import json
import math
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from fedge.job import parse_job
from support.commands import run
from support.installs import CHECKOUT
from support.manual import read
from support.vision import shared_file, unpack

EXAMPLES = CHECKOUT / "examples"
JOBS = sorted(str(path.parent.relative_to(EXAMPLES)) for path in EXAMPLES.rglob("job.toml"))


def prepared(example, *arguments):
    subprocess.run([sys.executable, EXAMPLES / example / "prepare.py", *arguments], check=True)


def fashion(folder):
    if not Path("/usr/share/datasets/fashion-mnist").exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    prepared("fashion_mnist", folder, "--devices", "100")
    return folder / "pi-1"


def femnist(folder):
    prepared("femnist", unpack("femnist/femnist-test.tar.bz2", folder / "raw") / "test", folder / "writers")
    return max((folder / "writers").iterdir(), key=lambda writer: (writer / "train.npz").stat().st_size)


def hapt(folder):
    prepared("hapt", unpack("hapt/hapt.tar.bz2", folder / "raw") / "RawData", folder)
    return folder / "site-1"


def heart(folder):
    return shared_file("data/heart-disease/processed.cleveland.data")


def pku(folder):
    prepared("pku_reid", unpack("pku-reid/pku-reid.tar.gz", folder / "raw"), folder)
    return folder / "a"


DATASETS = {prepare.__name__: prepare for prepare in (fashion, femnist, hapt, heart, pku)}


@pytest.fixture(scope="module")
def one_site(tmp_path_factory):
    return cache(lambda dataset: DATASETS[dataset](tmp_path_factory.mktemp(dataset)))


def dataset_of(example):
    return parse_job((EXAMPLES / example / "job.toml").read_bytes()).dataset


def test_every_example_loads_and_is_listed():
    assert set(map(dataset_of, JOBS)) == DATASETS.keys()
    folders = {path.name for path in EXAMPLES.iterdir() if path.is_dir()}
    assert folders - set(JOBS) == {"custom_method"}
    assert [name for name in {*folders, *JOBS} if f"]({name})" not in read("examples/README.md")] == []


@pytest.mark.slow
@pytest.mark.parametrize("example", JOBS)
def test_an_example_trains_a_round_and_exports(example, one_site):
    dataset = f"{dataset_of(example)}={one_site(dataset_of(example))}"
    checked = json.loads(run("fedge", "check", EXAMPLES / example, "--dataset", dataset, "--json").stdout)
    losses = [value for name, value in checked["metrics"].items() if name.endswith("loss")]
    assert checked["onnx"]["outputs"] and losses and all(map(math.isfinite, losses))
