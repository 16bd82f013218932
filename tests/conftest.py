import os

import pytest
from hypothesis import settings

from support.fleet import Fleet

os.environ.update(GRPC_VERBOSITY="NONE", GRPC_ENABLE_FORK_SUPPORT="0", ORT_DISABLE_TELEMETRY="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def fleet(tmp_path):
    """A running coordinator with no agents yet."""
    with Fleet(tmp_path) as running:
        running.start("coordinator")
        yield running


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    """A coordinator and the agents a, b and c, shared by a file's tests: they must leave it as they found it."""
    with Fleet(tmp_path_factory.mktemp("trio")) as running:
        running.start("coordinator")
        running.add_agents("a", "b", "c")
        yield running
