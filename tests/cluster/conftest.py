import pytest

from support.services import Services


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("services")) as running:
        yield running
