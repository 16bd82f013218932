"""The round machine, by example and under any order of events."""

import math

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fedge.blob import Blob
from fedge.exchange.reply import Cause, Reply
from fedge.exchange.script import Ask
from fedge.exchange.want import Want
from fedge.exchange.who import Buffer, SameCohort, Sample
from fedge.exchange.work import Work
from fedge_coordinator.rounds.attendance import ASK_AGAIN_SECONDS, Attendance
from fedge_coordinator.rounds.events import (
    Alive,
    Available,
    Close,
    Declined,
    Delivered,
    Failed,
    GiveUp,
    Invite,
    Reject,
    Restarted,
    Revoked,
    Tick,
    Unavailable,
)
from fedge_coordinator.rounds.machine import machine_for
from support.driver import job_with


class Screened(Want):
    noun = "updates"

    def screen(self, replies):
        return {agent: "exploded" for agent, reply in replies.items() if reply.norm > 100}


def machine(who=None, attendance=None, number=1, **agents):
    job = job_with(agents={key: value for key, value in agents.items() if value is not None})
    ask = Ask(Work("train", number), who or Sample(job.quorum(), job.agents.per_round), Screened())
    return machine_for(job, ask, attendance or Attendance())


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
    assert state.handle(Tick(), 15)[-1].reason.endswith("b: missed the deadline of 5 s 3 times")
    assert state.is_over


def test_a_spare_stands_in_for_an_agent_that_missed_the_deadline():
    state = machine(min=1, per_round=1, deadline=5, patience=100)
    state.handle(Available("ab"), 0)
    ((spare,),) = (action.agents for action in state.handle(Tick(), 5))
    assert counted(state.handle(delivered(spare), 6)) == [spare]


def fail_until_it_ends(state, failing, cause, online):
    """When each try began, and how it ended."""
    now, starts, actions = 0, [], state.handle(Available(online), 0)
    while not state.is_over and now < 10_000:
        if invited := [agent for action in actions if isinstance(action, Invite) for agent in action.agents]:
            starts.append(now)
            outcomes = (Failed(a, "no", cause) if a in failing else delivered(a) for a in invited)
            actions = [action for outcome in outcomes for action in state.handle(outcome, now)]
        else:
            actions = state.handle(Tick(), now := state.wake_at)
    return starts, actions[-1] if state.is_over else None


@pytest.mark.parametrize(
    ("failing", "cause", "number", "tries"),
    [
        pytest.param("b", Cause.JOB_FAULT, 5, 12, id="on one device"),
        pytest.param("ab", Cause.DATA_FAULT, 5, 12, id="data that was there before"),
        pytest.param("ab", Cause.DATA_FAULT, 1, 3, id="data that was never read"),
        pytest.param("ab", Cause.JOB_FAULT, 5, 3, id="the job's own code"),
        pytest.param("b", Cause.NON_FINITE, 5, 3, id="an update that would only come again"),
    ],
)
def test_tries_are_spaced_over_minutes_unless_waiting_cannot_help(failing, cause, number, tries):
    starts, ending = fail_until_it_ends(machine(number=number), failing, cause, "ab")
    assert starts == [0, 1, 3, 7, 15, 31, 63, 127, 247, 367, 487, 607][:tries]
    assert isinstance(ending, GiveUp) and ending.reason.endswith(f"{', '.join(failing)}: no")


def test_a_fault_in_the_code_is_not_tried_on_all_of_a_large_fleet():
    fleet = [f"a{number}" for number in range(1000)]
    starts, ending = fail_until_it_ends(machine(per_round=10), fleet, Cause.JOB_FAULT, fleet)
    assert isinstance(ending, GiveUp) and max(starts) == 0 and len(starts) <= 4


def test_a_broken_spare_does_not_fail_the_job_while_a_sound_agent_is_away():
    attendance = Attendance([{"round": 1, "agents": ["a", "b"], "rejected": []}])
    state = machine(attendance=attendance, number=2)
    starts, ending = fail_until_it_ends(state, "c", Cause.JOB_FAULT, "ac")
    assert ending is None and len(starts) > 12
    state.handle(Failed("c", "no", Cause.JOB_FAULT), 10_200)
    assert state.handle(Available("b"), 10_200) == [Invite(["b"])]
    assert counted(state.handle(delivered("b"), 10_201)) == ["a", "b"]


def play_rounds(rounds, failing, takes=0.01, fails_after=0.0):
    """The rounds in which c was invited, the time that all took, and the attendance."""
    job, attendance, now, invited = job_with(), Attendance(), 0, []
    for number in range(1, rounds + 1):
        state = machine_for(job, Ask(Work("train", number), Sample(2)), attendance)
        (invite,) = state.handle(Available("abc"), now)
        for agent in "ab":
            actions = state.handle(delivered(agent), now + takes)
        now += takes
        if "c" in invite.agents:
            invited.append(number)
            now += fails_after * failing(number)
            actions = state.handle(Failed("c", "no data", Cause.DATA_FAULT) if failing(number) else delivered("c"), now)
        attendance.note_updates(actions[-1].replies)
    return invited, now, attendance


def test_a_spare_that_keeps_failing_rests_for_ever_longer_and_counts_again_once_mended():
    invited, _, attendance = play_rounds(40, lambda number: True)
    assert invited == [1, 2, 4, 8, 16, 32]
    assert attendance.resting() == {"c": "no data"} and attendance.left_out() == "c: no data"
    invited, _, attendance = play_rounds(20, lambda number: number < 10)
    assert invited == [1, 2, 4, 8, 16, 17, 18, 19, 20]
    assert not attendance.resting() and not attendance.left_out()


def test_a_spare_that_is_slow_to_fail_costs_the_others_a_twentieth():
    _, seconds, _ = play_rounds(4000, lambda number: True, takes=0.05, fails_after=3)
    assert 200 < seconds <= 200 * 1.05 + 2 * 3


def test_a_spare_that_keeps_restarting_is_left_out_and_one_that_reconnects_is_not():
    state = machine()
    for event in (Available("abc"), delivered("a"), delivered("b"), Restarted("c")):
        state.handle(event, 0)
    for now in range(5, 500, 5):
        assert [state.handle(event, now) for event in (Unavailable("c"), Available("c"), Alive("c"))] == [[]] * 3
    rejection, closing = state.handle(Restarted("c"), 500)
    assert rejection == Reject("c", "it restarted 2 times without finishing its work")
    assert counted([closing]) == ["a", "b"]


def test_a_stalled_agent_is_left_out_only_with_the_quorum_in_and_after_ten_times_the_others():
    stalled, state = Alive("c", "no step", is_stalled=True), machine(patience=1000)
    for event, now in ((Available("abc"), 0), (delivered("a"), 2), (stalled, 50), (delivered("b"), 60), (stalled, 599)):
        assert not [action for action in state.handle(event, now) if not isinstance(action, Invite)]
    assert state.handle(Alive("c", "step 1 of 9"), 650) == []
    assert counted(state.handle(stalled, 700)) == ["a", "b"] and "no step" in state.rejected["c"]


def test_a_spare_is_invited_beside_a_stalled_agent():
    state = machine(min=1, per_round=1)
    ((first,),) = (action.agents for action in state.handle(Available("ab"), 0))
    assert state.handle(Alive(first, "no step", is_stalled=True), 5) == [Invite(list({"a", "b"} - {first}))]


def test_a_buffer_fills_from_agents_that_are_online_in_turns():
    state = machine(Buffer(2))
    assert state.handle(Available("a"), 0) == [Invite(["a"])]
    assert state.handle(delivered("a"), 1) == state.handle(Unavailable("a"), 2) == []
    assert state.handle(Available("b"), 100) == [Invite(["b"])]
    assert counted(state.handle(delivered("b"), 101)) == ["a", "b"]


def test_asking_one_agent_again_does_not_put_off_another_s_deadline():
    state = machine(deadline=7, patience=1000)
    for event in (Available("abc"), delivered("a"), Declined("c", "not approved")):
        state.handle(event, 0)
    for _ in range(20):
        now = state.wake_at
        if Invite(["c"]) in (actions := state.handle(Tick(), now)):
            state.handle(Declined("c", "not approved"), now)
        if any(isinstance(action, Reject) for action in actions):
            break
    assert (now, state.rejected["b"]) == (21, "missed the deadline of 7 s 3 times")


def test_one_broken_agent_that_is_online_first_does_not_fail_a_job_that_takes_agents_in_turns():
    starts, ending = fail_until_it_ends(machine(Buffer(2)), "c", Cause.DATA_FAULT, "c")
    assert ending is None and len(starts) > 12


def test_an_agent_that_left_in_mid_round_is_still_waited_for():
    attendance = Attendance([{"round": 1, "agents": ["b", "c"], "rejected": []}])
    state = machine(attendance=attendance, number=2, min=1)
    for event, now in ((Available("bc"), 0), (delivered("b"), 1), (Tick(), 10)):
        state.handle(event, now)
    assert state.rejected == {"c": "silent for over 10 s"}
    assert fail_until_it_ends(machine(attendance=attendance, number=3, min=1), "b", Cause.JOB_FAULT, "b")[1] is None


def test_agents_that_are_slow_to_fail_and_out_of_step_still_use_up_their_tries():
    state, takes, tries = machine(number=5, min=4, patience=10**7), {"b": 3000, "c": 3700, "d": 4100}, 0
    state.handle(Available("abcd"), 0), state.handle(delivered("a"), 1)
    fails_at = dict(takes)
    while not state.is_over:
        now, agent = min([(state.wake_at, ""), *((at, agent) for agent, at in fails_at.items())])
        fails_at.pop(agent, None)
        for action in state.handle(Failed(agent, "no", Cause.SYSTEM_FAULT) if agent else Tick(), now):
            fails_at |= {each: now + takes[each] for each in action.agents} if isinstance(action, Invite) else {}
        tries += agent == "b"
    assert 12 <= tries <= 14


def test_declining_is_no_failed_try():
    state = machine(min=1)
    state.handle(Available("a"), 0)
    for now in range(0, 100, 5):
        assert state.handle(Declined("a", "too hot"), now) == [] and "a: declined: too hot" in state.reason(now)
        assert state.handle(Tick(), now + ASK_AGAIN_SECONDS) == [Invite(["a"])]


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
        per_round = None if extra is None else quorum + extra
        self.state = machine(min=quorum, per_round=per_round, grace=grace, deadline=deadline)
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
                is_full = len(self.valid) == self.per_round
                assert (
                    self.may_drop_the_slow or is_full or all(self.now >= seen + 10 for seen in self.last_sign.values())
                )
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
    def restart(self, agent):
        if agent in self.last_sign:
            self.last_sign[agent] = self.now
        self.feed(Restarted(agent))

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


def test_the_same_cohort_closes_without_an_agent_that_is_silent_or_fails():
    state = machine(SameCohort(2, frozenset("abcd")))
    assert state.handle(Available("abce"), 0) == [Invite(["a", "b", "c"])]
    assert state.handle(Failed("c", "no"), 1) == [Reject("c", "no")]
    assert state.handle(delivered("a"), 1) == state.handle(delivered("b"), 1) == []
    (closing,) = state.handle(Tick(), state.wake_at)
    assert closing.replies.absent == {"c": "no", "d": "silent for over 10 s"}
    assert closing.replies.faults == {"c": "no"}


def test_the_same_cohort_waits_for_an_agent_that_is_reconnecting_whatever_the_grace():
    state = machine(SameCohort(1, frozenset("ab")), grace=0)
    state.handle(Available("a"), 0)
    assert state.handle(delivered("a"), 1) == state.handle(Available("b"), 5) == []
    assert counted(state.handle(delivered("b"), 6)) == ["a", "b"]
