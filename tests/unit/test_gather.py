"""The round machine, by example and under any order of events."""

import math

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fedge.blob import Blob
from fedge.job import Job
from fedge.methods.exchange import Ask, Reply
from fedge_coordinator.rounds import gather
from fedge_coordinator.rounds.gather import (
    Alive,
    Available,
    Close,
    Declined,
    Delivered,
    Failed,
    Gather,
    GiveUp,
    Invite,
    Reject,
    Revoked,
    Tick,
    Unavailable,
)


def machine(screen=lambda replies: {}, **agents):
    return Gather(Job(name="j", task="t:T", dataset="d", rounds=1, agents=agents), Ask("train", 1, screen=screen))


def delivered(agent, norm=1.0):
    return Delivered(Reply(agent, 1, {}, 0, Blob.of(b""), norm))


def counted(actions):
    return [reply.agent for action in actions if isinstance(action, Close) for reply in action.replies]


def test_a_round_does_not_start_below_its_quorum():
    state = machine(min=2)
    assert state.handle(Available("a"), 0) == [] and state.wake_at == math.inf
    assert state.reason(0) == "waiting for 1 more agent (2 needed, 1 ready)"
    assert state.handle(Available("b"), 1) == [Invite(["a", "b"])]


def test_the_slow_are_waited_for_and_the_silent_are_not():
    state = machine(min=1)
    state.handle(Available("abc"), 0)
    state.handle(delivered("a"), 1)
    for now in range(2, 1000, 2):
        assert state.handle(Alive("b", "step 410 of 900"), now) == []
    assert state.reason(999) == "1 of 3 updates in; waiting for b, step 410 of 900" and state.wake_at == 1008
    assert counted(state.handle(Tick(), 1008)) == ["a"] and state.rejected.keys() == {"b", "c"}


def test_without_a_quorum_a_silent_agent_is_awaited_or_replaced():
    state = machine(min=2)
    state.handle(Available("ab"), 0)
    state.handle(delivered("a"), 1)
    assert state.handle(Tick(), 1e6) == [] and "b went silent" in state.reason(1e6)
    assert state.handle(Available("c"), 1e6) == [Invite(["c"])]
    state.handle(delivered("b"), 1e6)
    assert counted(state.handle(delivered("c"), 1e6)) == ["a", "b", "c"]


def test_grace_runs_from_the_quorum():
    state = machine(min=1, grace=5, patience=100)
    state.handle(Available("ab"), 0)
    state.handle(delivered("a"), 20)
    assert state.wake_at == 25 and counted(state.handle(Tick(), 25)) == ["a"]


def test_three_missed_deadlines_fail_the_round_and_work_is_not_restarted_between_them():
    state = machine(min=2, deadline=5, patience=100)
    state.handle(Available("ab"), 0)
    state.handle(delivered("a"), 1)
    assert [state.handle(Tick(), now) for now in (5, 10)] == [[], []]
    assert state.handle(Tick(), 15) == [GiveUp("3 tries ended with too few valid updates: b: missed the deadline")]


def test_everyone_failing_once_is_one_try():
    state = machine(min=4)
    state.handle(Available("abcd"), 0)
    for _ in range(2):
        for agent in "abcd":
            assert state.handle(Failed(agent, "NaN"), 1) == [Reject(agent, "NaN"), Invite([agent])]
    assert state.handle(Failed("a", "NaN"), 2)[-1] == GiveUp(
        "3 tries ended with too few valid updates: a, b, c and 1 more: NaN"
    )


def test_declining_is_no_failed_try():
    state = machine(min=1)
    state.handle(Available("a"), 0)
    for now in range(0, 100, 5):
        assert state.handle(Declined("a", "too hot"), now) == [] and "a: declined: too hot" in state.reason(now)
        assert state.handle(Tick(), now + gather.ASK_AGAIN_SECONDS) == [Invite(["a"])]


def test_a_failed_agent_gives_its_place_to_another():
    state = machine(min=2, per_round=2)
    (first,) = state.handle(Available("abcdef"), 0)
    _, second = state.handle(Failed(first.agents[0], "NaN"), 1)
    assert len(second.agents) == 1 and second.agents[0] not in first.agents


names = st.sampled_from("abcde")


class AnyOrderOfEvents(RuleBasedStateMachine):
    """A model of the driver's own books, kept apart from the machine's."""

    @initialize(
        quorum=st.integers(1, 3),
        extra=st.none() | st.integers(0, 2),
        grace=st.none() | st.integers(0, 20),
        deadline=st.none() | st.integers(1, 40),
        online=st.sets(names),
    )
    def start(self, quorum, extra, grace, deadline, online):
        def screen(replies):
            return {agent: "exploded" for agent, reply in replies.items() if reply.norm > 100}

        per_round = None if extra is None else quorum + extra
        self.state = machine(screen, min=quorum, per_round=per_round, grace=grace, deadline=deadline)
        self.quorum, self.per_round, self.may_drop_the_slow = quorum, per_round, (grace, deadline) != (None, None)
        self.now, self.online, self.last_sign, self.valid, self.revoked = 0.0, set(online), {}, {}, set()
        self.ending, self.setbacks = None, 0
        self.feed(Available(online))

    def feed(self, event):
        for action in self.state.handle(event, self.now):
            assert self.ending is None, "nothing follows the end"
            if isinstance(action, Invite):
                assert set(action.agents) <= self.online - self.last_sign.keys() - self.valid.keys()
                assert len(action.agents) <= (self.per_round or 5)
                self.last_sign |= dict.fromkeys(action.agents, self.now)
                assert len(self.last_sign) + len(self.valid) >= self.quorum
            elif isinstance(action, Reject):
                self.setbacks += 1
                self.last_sign.pop(action.agent, None), self.valid.pop(action.agent, None)
            elif isinstance(action, Close):
                self.ending = action
                assert counted([action]) == sorted(self.valid) and len(self.valid) >= self.quorum
                assert all(reply.norm == 1 for reply in action.replies)
                assert self.may_drop_the_slow or all(self.now >= seen + 10 for seen in self.last_sign.values())
            else:
                self.ending = action
                assert len(self.valid) < self.quorum and (self.setbacks >= 3 or self.may_drop_the_slow)

    @rule(agent=names, is_online=st.booleans())
    def come_or_go(self, agent, is_online):
        if agent not in self.revoked:
            (self.online.add if is_online else self.online.discard)(agent)
            self.feed(Available([agent]) if is_online else Unavailable(agent))

    @rule(agent=names)
    def heartbeat(self, agent):
        if agent in self.last_sign:
            self.last_sign[agent] = self.now
        self.feed(Alive(agent))

    @rule(agent=names, norm=st.sampled_from([1, 1, 1, 1e6]))
    def deliver(self, agent, norm):
        if self.last_sign.pop(agent, None) is not None:
            self.valid[agent] = norm
        self.feed(delivered(agent, norm))

    @rule(agent=names, kind=st.sampled_from([Failed, Declined]))
    def fail(self, agent, kind):
        self.last_sign.pop(agent, None)
        self.feed(kind(agent, "because"))

    @rule(agent=names)
    def revoke(self, agent):
        (
            self.revoked.add(agent),
            self.online.discard(agent),
            self.last_sign.pop(agent, None),
            self.valid.pop(agent, None),
        )
        self.feed(Revoked(agent))

    @rule(seconds=st.integers(0, 12))
    def wait(self, seconds):
        self.now += seconds
        self.feed(Tick())

    @precondition(lambda self: self.ending is None)
    @invariant()
    def never_stuck_or_silent(self):
        assert self.state.wake_at > self.now and self.state.reason(self.now)
        assert self.state.wake_at < math.inf or not self.state.working

    def teardown(self):
        """Whatever came before, a healthy fleet ends the round."""
        for _ in range(4 if hasattr(self, "state") else 0):
            self.online |= set("xyz")
            self.feed(Available("xyz"))
            for agent in list(self.last_sign):
                self.deliver(agent, 1)
        assert getattr(self, "ending", True)


TestAnyOrderOfEvents = AnyOrderOfEvents.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=300, stateful_step_count=30)


def level(cohort, **agents):
    ask = Ask("train", 1, only=frozenset(cohort), quorum=len(cohort), may_end_short=True)
    return Gather(Job(name="j", task="t:T", dataset="d", rounds=1, agents=agents), ask)


def present(actions):
    return next(("".join(sorted(action.replies.present)) for action in actions if isinstance(action, Close)), None)


def test_an_exchange_ends_short_once_an_agent_is_silent_and_the_job_can_do_without_it():
    state = level("abc")
    assert state.handle(Available("abcd"), 0) == [Invite(["a", "b", "c"])]
    assert state.handle(delivered("a"), 1) == state.handle(delivered("b"), 1) == []
    assert present(state.handle(Tick(), state.wake_at)) == "abd"
    assert state.rejected == {"c": "silent for over 10 s"}


def test_it_ends_short_at_once_if_an_agent_has_already_left():
    state = level("abc")
    assert present(state.handle(Available("ab"), 0)) == "ab" and state.rejected == {"c": "it left in mid-round"}


def test_it_waits_for_an_agent_that_the_job_cannot_do_without():
    state = level("ab")
    assert state.handle(Available("a"), 0) == []
    assert state.handle(Available("b"), 50) == [Invite(["a", "b"])]
    state.handle(delivered("a"), 51)
    assert state.handle(Tick(), 70) == []
    assert present(state.handle(Available("c"), 80)) == "ac"


def test_an_agent_that_keeps_failing_ends_it_short_or_fails_the_job():
    for least, ending in ((2, Close), (3, GiveUp)):
        state = level("abc", min=least)
        for event in (Available("abc"), delivered("a"), delivered("b"), Failed("c", "no"), Failed("c", "no")):
            state.handle(event, 0)
        assert not state.is_over and isinstance(state.handle(Failed("c", "no"), 0)[-1], ending)
