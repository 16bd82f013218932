"""A device's models on disk, stopped at every step."""

import itertools
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from fedge_agent.models.shelf import Findings, Shelf
from support.damage import damaged

_DISK_CALLS = {"open", "write", "fsync", "chmod", "mkdir", "replace", "symlink", "unlink", "rmdir"}


class Killed(BaseException):
    pass


def install(state_dir, number):
    (shelf := Shelf(state_dir, "m")).load()
    if (key := str(number)) not in shelf.versions:
        made = Path(tempfile.mkdtemp(dir=shelf.incoming(key)))
        (made / "model.onnx").write_text(f"graph {number}")
        (made / "model.onnx.data").write_text(f"data {number}")
        shelf.add(key, number, made, Findings())
    if shelf.current is not shelf.versions[key]:
        assert shelf.switch(shelf.versions[key], keep_current=True)
    shelf.keep_only([key], [])
    return shelf


def contents(state_dir, link):
    model = (state_dir / "models/m" / link).resolve()
    return model.read_text(), model.with_name("model.onnx.data").read_text()


def test_a_whole_model_is_current_after_every_step_of_a_switch(tmp_path):
    seen = set()
    for last_step in itertools.count():
        install(folder := tmp_path / str(last_step), 1), install(folder, 2)
        steps = itertools.count()

        def watch(frame, event, function, steps=steps, last_step=last_step):
            if event == "c_call" and function.__name__ in _DISK_CALLS and next(steps) == last_step:
                raise Killed

        with suppress(Killed):
            sys.setprofile(watch)
            install(folder, 3)
        sys.setprofile(None)
        seen.add(contents(folder, "current.onnx"))
        install(folder, 3)
        assert (contents(folder, "current.onnx")[0], contents(folder, "previous.onnx")[0]) == ("graph 3", "graph 2")
        assert len(list(folder.glob("models/m/v*"))) == 2 and not list(folder.glob("models/m/.incoming/*"))
        if next(steps) <= last_step:
            break
    assert last_step > 20 and seen == {("graph 2", "data 2"), ("graph 3", "data 3")}


def test_a_damaged_version_is_never_switched_to(tmp_path):
    install(tmp_path, 1)
    shelf = install(tmp_path, 2)
    (shelf.previous.folder / "model.onnx.data").write_text("data ?")
    assert not shelf.switch(shelf.previous, keep_current=False)
    assert contents(tmp_path, "current.onnx")[0] == "graph 2" and list(shelf.versions) == ["2"]


@given(st.data())
def test_a_damaged_note_costs_at_most_its_version(tmp_path_factory, data):
    shelf = install(folder := tmp_path_factory.getbasetemp() / "noted", 1)
    whole = (about := shelf.current.folder / "about.json").read_bytes()
    about.write_bytes(data.draw(damaged(whole)))
    shelf.load()
    about.write_bytes(whole)
    assert all(isinstance(version.number, int) for version in shelf.versions.values())
    assert contents(folder, "current.onnx")[0] == "graph 1"
