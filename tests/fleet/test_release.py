"""What the last release stored opens whole, and its agents work or say why not."""

import shutil

import pytest

from support.by_commands import COORDINATOR
from support.release import EVERYBODY, ReleasedFleet

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    with ReleasedFleet(tmp_path_factory.mktemp("release")) as fleet:
        fleet.make()
        yield fleet


@pytest.fixture
def fleet(released):
    released.rewind()
    return released


def test_its_folders_open_and_its_job_ends_on_the_exact_weights(fleet):
    fleet.start(*EVERYBODY)
    fleet.check_that_all_goes_on()
    assert not any(str(fleet.code) in fleet.last_trainer(device) for device in "ab")


def test_its_backup_restores_on_a_new_machine(fleet):
    shutil.rmtree(fleet.folder / COORDINATOR)
    fleet.coordinator("restore", fleet.backup)
    fleet.start(*EVERYBODY)
    fleet.check_that_all_goes_on()


def test_an_agent_that_is_not_upgraded_does_fedavg_and_declines_scaffold_in_words(fleet):
    fleet.start(COORDINATOR, "a")
    fleet.start_released("b")
    fleet.check_that_all_goes_on()
    assert fleet.submit("common", "--wait")["rounds"][0]["agents"] == ["a", "b"]
    assert [str(fleet.code) in fleet.last_trainer(device) for device in "ab"] == [False, True]

    fleet.submit("corrected")
    waiting = fleet.until("corrected", lambda job: "upgrade" in job["reason"])
    assert waiting["round"] == 0 and "speaks protocol 1" in waiting["reason"]
    fleet.stop("b")
    fleet.start("b")
    done = fleet.until("corrected", lambda job: job["state"] == "completed")
    assert [each["agents"] for each in done["rounds"]] == [["a", "b"]] * 2
