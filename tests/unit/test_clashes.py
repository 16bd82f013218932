"""Clashes are told from restarts, whatever the order of connections."""

from hypothesis import given
from hypothesis import strategies as st

from fedge.link.identity import Subject
from fedge.v1.fleet_pb2 import Standing
from fedge_coordinator.live.clashes import CLEAR_SECONDS, Clashes
from fedge_coordinator.live.session import Session

PI = Subject("pi", "agent", "00", 0, 0, 1, key="shared")


def session(boot):
    return Session(PI, Standing(), "", boot)


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.floats(0, 100))))
def test_one_device_is_never_refused_however_it_restarts_and_loses_links(steps):
    clashes, older, boot, now = Clashes(), None, 0, 0.0
    for restarts, was_noticed, pause in steps:
        boot, now, older = boot + restarts, now + pause, None if was_noticed else older
        newcomer = session(str(boot))
        assert not clashes.refuses(newcomer, older, now) and not clashes.let_in(newcomer, older, now)
        older = newcomer


@given(st.lists(st.sampled_from("abcd")))
def test_the_first_of_several_copies_ends_up_as_the_only_one(order):
    clashes, older, found = Clashes(), None, False
    for boot in ["a", "b", *order, "a", *order]:
        if not clashes.refuses(newcomer := session(boot), older, 0):
            found |= clashes.let_in(newcomer, older, 0)
            assert boot == "a" or newcomer.counts_from > 0
            older = newcomer
    assert found and older.boot == "a" and clashes.must_renew(PI)


def test_a_copy_is_let_in_if_the_other_leaves_for_good_before_it_has_renewed():
    clashes, keeper = Clashes(), session("a")
    clashes.let_in(keeper, None, 0), clashes.let_in(session("b"), keeper, 0), clashes.let_in(keeper, session("b"), 0)
    clashes.note_left(keeper, 10)
    assert clashes.refuses(session("b"), None, 20) and not clashes.refuses(session("b"), None, 100)


def test_a_clash_clears_when_the_other_copy_has_stopped_calling():
    clashes = Clashes()
    assert clashes.note_second_copy(PI, 0) and not clashes.note_second_copy(PI, 300)
    assert clashes.current(299 + CLEAR_SECONDS) == {PI.id} and not clashes.current(301 + CLEAR_SECONDS)
