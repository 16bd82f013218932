"""Groups, channels, windows, and remote inputs over real sockets."""

import json
import socket
import threading
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedge.errors import FedgeError
from fedge.streams import Block, Channels, Group, ProviderError, Remote, SystemFault, read_blocks, read_labels
from fedge.streams.group import drive
from fedge.streams.server import Server
from fedge.tasks.streams.windows import cut_windows

# The steps that the input group of Idiap's BEAT platform takes.
BEAT = json.loads(Path(__file__).with_name("input_sync.json").read_text())


def group(sparse=(), **ranges):
    return Group({name: [Block(*r, n) for n, r in enumerate(blocks)] for name, blocks in ranges.items()}, sparse)


@pytest.fixture
def serving(tmp_path):
    servers = []

    def start(**inputs):
        servers.append(Server(tmp_path / "s", inputs))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01]).start()
        return tmp_path / "s"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("case", BEAT, ids=lambda case: case["name"])
def test_steps_are_beats(case):
    steps = group(**case["inputs"])
    for expected in case["steps"]:
        step = next(steps)
        assert (step.start, step.end) == (expected["start"], expected["end"])
        assert (step.changed, step.done) == (set(expected["changed"]), set(expected["done"]))
        assert {name: step[name] for name in case["inputs"]} == expected["block"]
    with (
        pytest.raises(FedgeError, match=f"'{case['error']['input']}' ends")
        if case["error"]
        else pytest.raises(StopIteration)
    ):
        next(steps)


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ([(0, 4)], "ends at 4"),
        ([], "has no blocks"),
        ([(0, 4), (4, 9)], "overlaps"),
        ([(5, 6), (0, 4)], "overlaps itself or goes backwards"),
        ([(0, 4), (9, 5)], "has a block that runs backwards"),
        ([(0, 4), (7, 9)], "has a gap from 5 to 6"),
    ],
)
def test_a_faulty_input_is_named(odd, words):
    with pytest.raises(FedgeError, match=f"'odd' {words}"):
        list(group(sound=[(0, 9)], odd=odd))


CUTS = st.sets(st.integers(1, 29)).map(lambda cuts: [(a, b - 1) for a, b in pairwise([0, *sorted(cuts), 30])])
GAPPY = CUTS.flatmap(lambda blocks: st.sets(st.sampled_from(blocks)).map(sorted))


@given(CUTS, CUTS, GAPPY, GAPPY)
def test_steps_cover_exactly_the_indices_that_every_input_has(a, b, c, d):
    inputs = {"a": a, "b": b, "c": c, "d": d}
    owners = {name: {i: n for n, (x, y) in enumerate(r) for i in range(x, y + 1)} for name, r in inputs.items()}
    covered, before = [], {}
    for step in group(sparse=["c", "d"], **inputs):
        now = {name: step[name] for name in inputs}
        assert step.start <= step.end
        assert all(owners[name][index] == now[name] for name in inputs for index in (step.start, step.end))
        assert step.changed == {name for name in inputs if now[name] != before.get(name)}
        assert step.done == {name for name in inputs if inputs[name][now[name]][1] == step.end}
        covered += range(step.start, step.end + 1)
        before = now
    assert covered == sorted(owners["c"].keys() & owners["d"].keys())


def test_only_fedge_advances_the_main_channel():
    channels = Channels({"video": group(a=[(0, 0), (1, 1)]), "notes": group(b=[(0, 5), (6, 7), (8, 9)])})
    assert channels[0] is channels["video"] is channels.main and channels[1] is channels["notes"]
    for step in drive(channels):
        with pytest.raises(FedgeError, match="fedge advances the main group"):
            next(channels["video"])
        assert channels.main.step is step and next(channels["notes"])["b"] == step["a"]
    assert step.end == 1
    with pytest.raises(FedgeError, match="did you mean 'notes'"):
        channels["note"]


def test_windows_cross_blocks_but_not_labels_or_gaps():
    rows = np.arange(40)[:, None]
    ranges = [(0, 2, "x"), (3, 7, "x"), (8, 12, "y"), (20, 22, "y"), (30, 33, "y")]
    cut = cut_windows(((Block(a, b, rows[a : b + 1]), label) for a, b, label in ranges), 4, 2)
    found = [(label, window.ravel().tolist()) for windows, label in cut for window in windows]
    assert found == [(label, list(range(a, a + 4))) for label, a in zip("xxxyy", (0, 2, 4, 8, 30), strict=True)]


def test_files_and_remote_inputs_mix_at_different_rates(serving, tmp_path):
    (tmp_path / "slow.csv").write_text("x,y\n0,0\n1,10\n2,20\n")
    (tmp_path / "labels.csv").write_text("Label;Start;End\nsit;4;5\nwalk;1;2\n")
    fast = Remote(serving(fast=[Block(0, 2, np.arange(3)), Block(3, 5, np.arange(3, 6))]), "fast")
    files = {"slow": read_blocks(tmp_path / "slow.csv", every=2), "label": read_labels(tmp_path / "labels.csv")}
    steps = [
        (s["label"], s.rows("fast").tolist(), s.rows("slow")[:, 1].tolist())
        for s in Group({"fast": fast, **files}, ["label"])
    ]
    assert steps == [("walk", [1, 2], [0, 10]), ("sit", [4, 5], [20, 20])] and fast.waited > 0
    (tmp_path / "slow.csv").write_text("0,0\n1,SECRET\n")
    with pytest.raises(FedgeError, match=r"slow.csv is not a table of numbers near row 1; [^S]*$"):
        list(read_blocks(tmp_path / "slow.csv"))


@pytest.mark.parametrize("batch", [1, 3, 1024])
def test_blocks_arrive_as_they_were_served(serving, batch):
    data = [np.ones((2, 3), "f4"), np.eye(3, 2, dtype="f4").T, "sit", np.ones((2, 3), "f4"), {"a": [1]}, None]
    data += [np.zeros((0, 3)), np.arange(300_000), np.array([True])]
    remote = Remote(serving(x=[Block(n, n, item) for n, item in enumerate(data)]), "x", batch=batch)
    for _ in range(2):
        for number, (block, item) in enumerate(zip(remote, data, strict=True)):
            assert block[:2] == (number, number)
            np.testing.assert_array_equal(block.data, item, strict=True)


def test_errors_say_who_failed(serving, tmp_path):
    release = threading.Event()

    def broken():
        yield Block(0, 0)
        raise KeyError("SECRET")

    with pytest.raises(SystemFault, match=r"system fault on the input 'x': nothing listens"):
        list(Remote(tmp_path / "s", "x"))
    with socket.socket(socket.AF_UNIX) as dying:
        dying.bind(str(tmp_path / "s"))
        dying.listen()
        threading.Thread(target=lambda: dying.accept()[0].close()).start()
        with pytest.raises(SystemFault, match="the connection broke"):
            list(Remote(tmp_path / "s", "x"))
    path = serving(broken=broken, stuck=lambda: release.wait() and [], objects=[Block(0, 0, np.array([{}]))])
    for name, words in {"other": "does not serve", "broken": "raised KeyError;", "objects": "TypeError"}.items():
        with pytest.raises(ProviderError, match=f"provider failed on the input '{name}'.*{words}[^S]*$"):
            list(Remote(path, name))
    with pytest.raises(ProviderError, match=r"deadline of 0.1 s"):
        list(stuck := Remote(path, "stuck", deadline=0.1))
    release.set()
    assert stuck.waited >= 0.1 and path.stat().st_mode & 0o777 == 0o660
    with pytest.raises(FedgeError, match="already in use"):
        serving()
