import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kame_engine.errors import CallError
from kame_engine.frames import FRAME_SAMPLES, silence
from kame_engine.protocol import WINDOW, Hint, Sampling
from kame_engine.serving.scheduler import MAX_WAITING_HINTS, Scheduler
from kame_engine.speaker import Begin, Finish, Hear
from tests.support.properties import examples

SLOTS = 3


class AnyOrder(RuleBasedStateMachine):
    """Plays the speaker's part, and checks what it is given against what each call sent."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(SLOTS)
        self.calls = {}
        self.in_slot = {}

    def pick(self, data):
        return data.draw(st.sampled_from(list(self.calls)))

    @rule()
    def join(self):
        if len(self.calls) == SLOTS:
            with pytest.raises(CallError, match="full"):
                self.scheduler.join(Sampling(), True, 0)
        else:
            self.calls[self.scheduler.join(Sampling(), True, 0)] = {"sent": 0, "heard": 0, "hints": [], "ended": False}

    @precondition(lambda self: self.calls)
    @rule(data=st.data())
    def frame(self, data):
        seat = self.pick(data)
        call = self.calls[seat]
        if not call["ended"] and call["sent"] - call["heard"] < WINDOW:
            self.scheduler.push(seat, silence() + call["sent"] / 1024, 0)
            call["sent"] += 1

    @precondition(lambda self: self.calls)
    @rule(data=st.data(), frame=st.none() | st.integers(0, 5), text=st.text(max_size=2))
    def hint(self, data, frame, text):
        seat = self.pick(data)
        self.calls[seat]["hints"].append(Hint("h", text, frame=frame))
        self.scheduler.hint(seat, self.calls[seat]["hints"][-1])

    @precondition(lambda self: self.calls)
    @rule(data=st.data(), gracefully=st.booleans())
    def leave(self, data, gracefully):
        seat = self.pick(data)
        if gracefully:
            self.scheduler.end(seat)
            self.calls[seat]["ended"] = True
        else:
            self.scheduler.leave(seat)
            del self.calls[seat]

    @rule()
    def step(self):
        ready = {seat.slot for seat, call in self.calls.items() if call["sent"] > call["heard"] or call["ended"]}
        batch = self.scheduler.next_batch(0)
        slots = [work.slot for _, work in batch]
        assert len(set(slots)) == len(slots)
        assert ready <= set(slots)
        for seat, work in batch:
            assert self.in_slot.get(work.slot) is (None if isinstance(work, Begin) else seat)
            self.in_slot[work.slot] = None if isinstance(work, Finish) else seat
            if isinstance(work, Hear):
                call = self.calls[seat]
                assert work.audio[0] == call["heard"] / 1024
                assert work.hints == [hint for hint in call["hints"] if (hint.frame or 0) <= call["heard"]]
                call["hints"] = [hint for hint in call["hints"] if (hint.frame or 0) > call["heard"]]
                call["heard"] += 1
            if isinstance(work, Finish) and (call := self.calls.pop(seat, None)):
                assert call["ended"]
                assert call["heard"] == call["sent"]

    @invariant()
    def every_slot_is_accounted_for(self):
        assert self.scheduler.free == SLOTS - len(self.calls)


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = examples(100)


def run(scheduler, seats, start, seconds, wait):
    for now in np.arange(start, start + seconds, 0.08):
        for seat in seats:
            scheduler.push(seat, silence(), now - wait)
        scheduler.next_batch(now)
    return start + seconds


def seated(scheduler, count, live=True):
    seats = [scheduler.join(Sampling(), live, 0) for _ in range(count)]
    scheduler.next_batch(0)
    return seats


def test_overload_refuses_live_calls_until_it_passes():
    scheduler = Scheduler(8)
    seats = seated(scheduler, 2)
    now = run(scheduler, seats, 0, 0.5, wait=0.2)
    assert not scheduler.overloaded(now)
    now = run(scheduler, seats, now, 1, wait=0.2)
    with pytest.raises(CallError, match="overloaded"):
        scheduler.join(Sampling(), True, now)
    assert scheduler.join(Sampling(), False, now).slot == 2
    assert not scheduler.overloaded(run(scheduler, seats, now, 0.2, wait=0.01))


def test_overload_refuses_nobody_once_no_live_call_runs():
    scheduler = Scheduler(2)
    [seat] = seated(scheduler, 1)
    now = run(scheduler, [seat], 0, 2, wait=0.2)
    scheduler.leave(seat)
    assert scheduler.join(Sampling(), True, now).slot == 0
    assert not scheduler.overloaded(now)


def test_recordings_may_wait():
    scheduler = Scheduler(4)
    seated(scheduler, 1)
    assert not scheduler.overloaded(run(scheduler, seated(scheduler, 2, live=False), 0, 3, wait=2))


def test_wild_samples_are_tamed():
    scheduler, wild = Scheduler(1), silence()
    wild[:4] = np.nan, np.inf, -7, 0.5
    scheduler.push(seated(scheduler, 1)[0], wild, 0)
    assert scheduler.next_batch(0)[0][1].audio[:4].tolist() == [0, 1, -1, 0.5]


def test_queues_are_bounded():
    scheduler = Scheduler(1)
    [seat] = seated(scheduler, 1)
    with pytest.raises(CallError, match="unanswered"):
        for _ in range(WINDOW + 1):
            scheduler.push(seat, silence(), 0)
    with pytest.raises(CallError, match="hints"):
        for _ in range(MAX_WAITING_HINTS + 1):
            scheduler.hint(seat, Hint("h", "later", frame=10**6))
    with pytest.raises(CallError, match=str(FRAME_SAMPLES)):
        scheduler.push(seat, silence(100), 0)
