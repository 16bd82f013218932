"""What an agent decides by itself, before any worker starts."""

import asyncio
from types import SimpleNamespace

import pytest

from fedge import bundle
from fedge.errors import FedgeError
from fedge.settings.built_in import task_version
from fedge.v1 import PROTOCOL
from fedge.v1 import fleet_pb2 as pb
from fedge.worker.device_state import DeviceState
from fedge_agent.assignments import Assignments
from fedge_agent.config import Config
from fedge_agent.limits import Limits


def answer_to(tmp_path, **fields):
    (tmp_path / "job.toml").write_text('name = "j"\ntask = "table"\ndataset = "d"\nrounds = 1')
    packed, _ = bundle.pack(tmp_path)
    usual = {"id": "a" * 24, "job": "b" * 8, "protocol": PROTOCOL, "task_version": task_version("table")}
    code = pb.Blob(digest=packed.digest, size=packed.size, data=packed.read())

    async def ask():
        sent = asyncio.Queue()
        connection = SimpleNamespace(lost=asyncio.Future(), send=sent.put_nowait)
        assignments = Assignments(tmp_path / "state", Config, Limits(tmp_path / "usage"), workers=None, identity=None)
        assignments.take(connection, pb.CoordinatorMessage(assignment=pb.Assignment(bundle=code, **usual | fields)))
        return (await asyncio.wait_for(sent.get(), 10)).failure

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("field", "words"), [("protocol", "speaks protocol"), ("task_version", "built-in task 'table'")]
)
def test_a_version_that_it_cannot_honour_is_declined(tmp_path, field, words):
    failure = answer_to(tmp_path, **{field: 99})
    assert failure.declined and words in failure.reason and "99; upgrade" in failure.reason


def test_an_id_cannot_name_a_path(tmp_path):
    with pytest.raises(FedgeError, match="hexadecimal"):
        answer_to(tmp_path, job="../../elsewhere")


def test_a_device_whose_updates_never_count_keeps_one_round_only(tmp_path):
    kept = DeviceState(tmp_path, "j")
    for number in (1, 2, 3):
        start = kept.starting_point(0)
        assert start.path is None
        kept.keep_only(start)
        (tmp_path / "written").write_text(f"after {number}")
        kept.save(tmp_path / "written", number)
    assert [path.name for path in (tmp_path / "kept" / "j").iterdir()] == ["3"]
    assert kept.starting_point(3).path.read_text() == "after 3"
