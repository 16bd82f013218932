import pytest

from support.installs import BESIDE_TORCH, CHECKOUT, link_installed, pip


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    return next(folder.glob("fedge-*.whl"))


@pytest.fixture(scope="session")
def wheels(tmp_path_factory, wheel):
    """A folder with fedge, its dependencies and what builds it, but no torch."""
    folder = tmp_path_factory.mktemp("wheels")
    pip("download", "--dest", folder, "--constraint", CHECKOUT / "constraints.txt", "hatchling", *BESIDE_TORCH)
    (folder / wheel.name).hardlink_to(wheel)
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def only_torch(tmp_path_factory):
    """The packages of a device that has torch, and nothing else."""
    folder = tmp_path_factory.mktemp("torch")
    link_installed("torch", folder)
    folder.chmod(0o755)
    return folder
