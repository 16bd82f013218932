"""What the last release stored in PostgreSQL and a bucket opens whole."""

import shutil

import pytest

from support.by_commands import COORDINATOR
from support.release import EVERYBODY, ReleasedFleet

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]


def new_store(services):
    database, blobs = services.urls(services.new_database())
    return "--database", database, "--blobs", blobs


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, services):
    with ReleasedFleet(tmp_path_factory.mktemp("release")) as fleet:
        fleet.make(*new_store(services))
        yield fleet


def test_its_database_and_bucket_open_with_one_agent_not_upgraded(fleet):
    fleet.rewind()
    # As on a standby, which has no copies of the bucket's files.
    shutil.rmtree(fleet.folder / COORDINATOR / "blobs")
    fleet.start(COORDINATOR, "b")
    fleet.start_released("a")
    fleet.check_that_all_goes_on()
    assert [str(fleet.code) in fleet.last_trainer(device) for device in "ab"] == [True, False]


def test_its_backup_restores_into_an_empty_database(fleet, services):
    fleet.rewind()
    shutil.rmtree(fleet.folder / COORDINATOR)
    fleet.coordinator("restore", fleet.backup, *new_store(services))
    fleet.start(*EVERYBODY)
    fleet.check_that_all_goes_on()
