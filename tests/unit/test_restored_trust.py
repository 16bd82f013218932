"""A restore undoes nothing about who and what is trusted, as far as the state that it replaces can be read."""

import shutil
import tomllib

import pytest

from fedge.errors import FedgeError
from fedge.link import keys
from fedge.link.identity import Identity
from fedge.worker import policy
from fedge_coordinator import backup, installation
from fedge_coordinator.trust.authority import Authority

WITHDRAWN, GIVEN = "a" * 64, "b" * 64


def join(registrar, name, role="agent"):
    _, secret = registrar.store.create_token(role, 1, 60, "admin")
    key = keys.new_key()
    return registrar.join(secret, name, keys.signing_request(key), role == "agent"), key


def renew(registrar, certificate, key):
    request = keys.signing_request(new := keys.new_key())
    return registrar.renew(certificate, request, keys.load_key(key).sign(request.encode(), keys.SIGNATURE)), new


def call(state, certificate, _key=None):
    """The code with which a call is refused, if it is."""
    with installation.open_registrar(state) as registrar:
        try:
            registrar.take_into_use(subject := keys.subject_of(certificate))
            return registrar.check(subject)
        except FedgeError as error:
            return error.code


def admin_of(state):
    return Identity.load(state / "admin.toml").certificate


def lose_the_database(state):
    for path in state.glob("fedge.db*"):
        path.unlink()


@pytest.fixture
def state(tmp_path):
    installation.initialise(tmp_path / "state", {"hosts": ["127.0.0.1"]})
    return tmp_path / "state"


@pytest.fixture
def tar(tmp_path):
    return tmp_path / "backup.tar"


def test_generations_later_members_and_deletions_are_kept(state, tar):
    with installation.open_registrar(state) as registrar:
        old, gone = join(registrar, "pi"), join(registrar, "gone")
        backup.back_up(state, tar)
        new, fork, alice = renew(registrar, *old), renew(registrar, *old), join(registrar, "alice", "viewer")
        registrar.delete_agent("gone", "admin")
        namesake, brief = join(registrar, "gone"), join(registrar, "brief")
        registrar.delete_agent("brief", "admin")
    assert call(state, *new) is None
    backup.restore(tar, state)
    codes = [call(state, *each) for each in (old, fork, gone, brief, new, alice, namesake)]
    assert codes == ["superseded", "superseded", "deleted", "deleted", None, None, None]


@pytest.mark.parametrize("loses_the_database", [False, True])
def test_the_authority_the_code_policy_and_the_admin_are_kept(state, tar, loses_the_database):
    installation.approve(state, WITHDRAWN)
    backup.back_up(state, tar)
    retired = admin_of(state)
    for _ in range(2):
        installation.start_rotation(state), installation.finish_rotation(state, force=True)
    with installation.open_registrar(state) as registrar:
        lost = registrar.make_admin("admin", "me").certificate
        registrar.make_admin("admin", "me").save(state / "admin.toml")
    policy.withdraw_approval(state, WITHDRAWN), installation.approve(state, GIVEN)
    with (state / "coordinator.toml").open("a") as file:
        file.write('code = "approved"\n')
    authority = Authority.load(state)
    if loses_the_database:
        lose_the_database(state)
    said = " ".join(backup.restore(tar, state).carried.describe())
    assert Authority.load(state) == authority and policy.approved(state) == [GIVEN]
    assert tomllib.loads((state / "coordinator.toml").read_text())["code"] == "approved"
    assert [call(state, each) for each in (retired, lost, admin_of(state))] == ["retired_root", "superseded", None]
    assert "root was rotated" in said and "1 given, 1 withdrawn" in said and "recover-admin" not in said


def test_the_end_of_a_rotation_is_kept(state, tar):
    installation.start_rotation(state)
    backup.back_up(state, tar)
    installation.finish_rotation(state, force=True)
    lose_the_database(state)
    assert "recover-admin" in " ".join(backup.restore(tar, state).carried.describe())
    assert not Authority.load(state).old_root


def test_a_backup_that_is_newer_than_the_machine_wins(state, tar, tmp_path):
    stale = shutil.copytree(state, tmp_path / "stale")
    installation.start_rotation(state), installation.approve(state, GIVEN)
    with installation.open_registrar(state) as registrar:
        registrar.make_admin("admin", "me").save(state / "admin.toml")
    backup.back_up(state, tar)
    backup.restore(tar, stale)
    assert Authority.load(stale) == Authority.load(state) and policy.approved(stale) == [GIVEN]
    assert admin_of(stale) == admin_of(state)


@pytest.mark.parametrize("damaged", ["authority.toml", "coordinator.toml", "admin.toml"])
def test_a_damaged_file_comes_from_the_backup(state, tar, damaged):
    backup.back_up(state, tar)
    before = (state / damaged).read_bytes()
    (state / damaged).write_bytes(b"\xff" + before[:50])
    backup.restore(tar, state)
    assert (state / damaged).read_bytes() == before and call(state, admin_of(state)) is None


def test_on_a_new_machine_later_agents_rejoin_and_later_people_do_not(state, tar, tmp_path):
    backup.back_up(state, tar)
    with installation.open_registrar(state) as registrar:
        pi, leaver = join(registrar, "pi"), join(registrar, "leaver", "admin")
    installation.initialise(new := tmp_path / "new", {"hosts": ["127.0.0.1"], "code": "builtin"})
    backup.restore(tar, new)
    assert Authority.load(new) == Authority.load(state) and "builtin" not in (new / "coordinator.toml").read_text()
    assert call(new, *pi) is None and call(new, admin_of(new)) is None
    with installation.open_registrar(new) as registrar:
        with pytest.raises(FedgeError, match="does not know leaver"):
            renew(registrar, *leaver)
        assert call(new, *leaver) and [member.name for member in registrar.store.all()] == ["admin", "pi"]
