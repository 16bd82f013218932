"""Errors are told apart by their codes, whatever they say."""

import errno

import pytest
from sqlalchemy import create_engine
from sqlalchemy.exc import DBAPIError

from fedge.errors import FedgeError
from fedge.worker.faults import classify
from fedge.worker_messages import Fault, Setup, WorkFailed
from fedge_coordinator.store.database import storage_trouble


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_is_declined_in_any_language(tmp_path, number):
    with pytest.raises(OSError) as raised:
        raise OSError(number, "Kein Platz")
    for failure in (WorkFailed.of(raised.value), classify(raised.value, Setup(str(tmp_path), str(tmp_path)))):
        assert failure.fault == Fault.DISK_FULL and failure.fault.declines
    assert storage_trouble(raised.value) == "the coordinator's disk is full"


def test_the_words_alone_make_no_full_disk():
    assert WorkFailed.of(FedgeError("the disk is full")).fault == Fault.JOB
    assert "storage is failing" in storage_trouble(OSError(errno.EXFULL, "Exchange full"))


def test_a_full_database_is_a_full_disk(tmp_path):
    with create_engine(f"sqlite:///{tmp_path}/small.db").connect() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        with pytest.raises(DBAPIError) as raised:
            connection.exec_driver_sql("CREATE TABLE wide AS SELECT zeroblob(100000)")
    assert storage_trouble(raised.value) == "the coordinator's disk is full"
