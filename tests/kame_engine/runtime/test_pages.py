"""The page allocator, on a store whose entries are labels that say who wrote them."""

import random

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kame_engine.errors import CallError, ErrorCode
from kame_engine.kernels.paged import PAGE, places
from kame_engine.model.cache import pages_for
from kame_engine.runtime.pages import PageAllocator, Request
from tests.support.properties import examples

SLOTS, STEPS = 6, np.zeros((1, 1), np.int32)
PROMPTS = [
    Request(),
    Request(5),
    Request(0, 62, b"silence"),
    Request(131, 130, b"voice and role"),
    Request(64, 126, b"role and silence"),
    Request(3, 140, b"hardly pinned"),
    Request(70, 69, b"cloned", private=True),
]


class Labels:
    def __init__(self, pages, context, slots=SLOTS):
        self.entries = [None] * (pages * PAGE)
        self.table = np.zeros((slots, 2, 2 * pages_for(context)), np.int32)

    def map(self, slot, part, number, page):
        self.table[slot, part, number % self.table.shape[2]] = page

    def copy(self, source, target, start, stop):
        self.entries[target * PAGE + start : target * PAGE + stop] = self.entries[source * PAGE :][start:stop]

    def erase(self, pages):
        for page in pages:
            self.entries[page * PAGE : (page + 1) * PAGE] = [None] * PAGE


class Calls(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(5, 24), context=st.sampled_from([300, 384, 500]), least=st.sampled_from([1, 100, 500])
    )
    def start(self, pages, context, least):
        self.store, self.context, self.least = Labels(pages, context), context, least
        self.allocator = PageAllocator(self.store, pages, context, least)
        self.calls, self.opened = {}, 0

    def label(self, slot, position):
        number, request = self.calls[slot]
        return (request.prompt_key if position < request.prompt_frames else number), position

    def assert_sees_its_own(self, slot, forgotten, length):
        sinks = self.calls[slot][1].sinks
        for seen in (range(min(sinks, length)), range(sinks + max(forgotten, length - self.context), length)):
            held = [self.store.entries[at] for at in places(self.store.table[slot], sinks, seen)]
            assert held == [self.label(slot, position) for position in seen]

    @precondition(lambda self: len(self.calls) < SLOTS)
    @rule(prompt=st.sampled_from(PROMPTS), recording=st.sampled_from([False] * 3 + [True]), moved=st.booleans())
    def open(self, prompt, recording, moved):
        slot = min(set(range(SLOTS)) - set(self.calls))
        request = Request(**vars(prompt) | {"whole_context": recording, "moved": moved})
        room = self.allocator.room(request)
        try:
            kept = self.allocator.open(slot, request)
        except CallError as error:
            assert not room
            assert self.calls or error.code == ErrorCode.BAD_REQUEST
            return
        assert room
        self.calls[slot], self.opened = (self.opened, request), self.opened + 1
        assert self.allocator.length(slot) == (0 if kept is None else request.prompt_frames)

    @precondition(lambda self: self.calls)
    @rule(pick=st.integers(0, SLOTS), piece=st.sampled_from([1, 1, 7, 64, 128]), pieces=st.integers(1, 70))
    def grow(self, pick, piece, pieces):
        slot, allocator = sorted(self.calls)[pick % len(self.calls)], self.allocator
        request = self.calls[slot][1]
        for _ in range(pieces if piece < 64 else pieces % 5):
            length, forgotten = allocator.length(slot), allocator.forgotten(slot)
            stop = length + min(piece, allocator.guaranteed_frames(slot))
            stop = min(stop, request.prompt_frames) if length < request.prompt_frames else stop
            others = {other: allocator.forgotten(other) for other in self.calls if other != slot}
            allocator.extend(slot, stop)
            if piece > 1:  # Prefill reads what was there before it stores anything.
                self.assert_sees_its_own(slot, forgotten, length)
            new = range(length, stop)
            for position, at in zip(new, places(self.store.table[slot], request.sinks, new), strict=True):
                self.store.entries[at] = self.label(slot, position)
            assert allocator.forgotten(slot) >= forgotten
            if any(allocator.forgotten(other) > before for other, before in others.items()):
                assert not allocator.free_pages
            if stop == request.prompt_frames:
                allocator.keep_prompt(slot, STEPS)

    @precondition(lambda self: self.calls)
    @rule(pick=st.integers(0, SLOTS), spoiled=st.booleans())
    def close(self, pick, spoiled):
        slot = sorted(self.calls)[pick % len(self.calls)]
        del self.calls[slot]
        self.allocator.close(slot, spoiled)

    @invariant()
    def every_call_sees_its_own_frames_and_at_least_its_guarantee(self):
        windows = [self.context]
        for slot, (_, request) in self.calls.items():
            length, forgotten = self.allocator.length(slot), self.allocator.forgotten(slot)
            self.assert_sees_its_own(slot, forgotten, length)
            least = self.context if request.whole_context else max(request.sinks + self.least, request.prompt_frames)
            assert length - forgotten >= min(length, least, self.context)
            windows += [length - forgotten] * bool(forgotten)
        assert self.allocator.shortest_window == min(windows)

    @invariant()
    def a_cloned_voice_goes_with_its_last_call(self):
        if not any(request.private for _, request in self.calls.values()):
            assert not any(entry and entry[0] == b"cloned" for entry in self.store.entries)

    def teardown(self):
        """No page was lost or doubled: once all calls are gone, new ones can fill every page."""
        if hasattr(self, "allocator"):
            self.allocator.clear()
            taken = [self.allocator._take(longer_than=0) for _ in range(self.allocator.pages + 1)]
            assert taken.pop() is None
            assert sorted(taken) == list(range(self.allocator.pages))


TestAnyCalls = Calls.TestCase
TestAnyCalls.settings = settings(examples(100), stateful_step_count=40)


def allocator_of(pages, context=640, least=128, slots=SLOTS):
    return PageAllocator(Labels(pages, context, slots), pages, context, least)


def test_a_page_comes_back_from_the_longest_window_and_only_when_none_is_free():
    allocator = allocator_of(14)
    for slot, pages in enumerate([7, 4, 3]):
        allocator.open(slot, Request(moved=True))
        allocator.extend(slot, pages * PAGE)
    assert allocator.shortest_window == 640
    allocator.extend(2, 3 * PAGE + 1)
    assert [allocator.forgotten(slot) for slot in range(3)] == [PAGE, 0, 0]
    assert allocator.shortest_window == 6 * PAGE


def test_a_nearly_used_up_pool_refuses_a_new_call_but_takes_a_moved_one():
    allocator = allocator_of(10)
    allocator.open(0, Request())
    assert allocator.room(Request()) == 4
    allocator.extend(0, 7 * PAGE)
    with pytest.raises(CallError, match="nearly used up") as refusal:
        allocator.open(1, Request())
    assert refusal.value.code == ErrorCode.FULL
    allocator.open(1, Request(moved=True))


def test_calls_with_one_prompt_share_its_whole_pages():
    allocator, prompt = allocator_of(30), Request(200, 199, b"voice")
    assert allocator.open(0, prompt) is None
    allocator.extend(0, 199)
    allocator.keep_prompt(0, STEPS)
    assert allocator.open(1, prompt) is STEPS
    assert len(set(allocator.pages_of(0)) & set(allocator.pages_of(1))) == 3
    assert allocator.free_pages == 30 - 5


def test_with_the_whole_context_guaranteed_a_pool_takes_its_calls_however_old_they_are():
    allocator = allocator_of(3 * 47, context=3000, least=3000)
    for slot in range(3):
        assert allocator.room(Request()) == 3 - slot
        allocator.open(slot, Request())
        allocator.extend(slot, 10_000)
    assert (allocator.room(Request()), allocator.shortest_window) == (0, 3000)


class Nowhere:
    map = copy = erase = staticmethod(lambda *arguments: None)


def lines_in_use(pages, lines, seconds):
    """Half an hour of `lines` that dial again as each call ends. Gives the mean calls, and the share shortened."""
    allocator, chance, stride = PageAllocator(Nowhere(), pages, 3000, 768), random.Random(0), 32
    starts, ends, counts, shortened = [chance.uniform(0, 1500) for _ in range(lines)], {}, [], []
    for frame in range(0, 22_500, stride):
        for slot in range(lines):
            if slot not in ends and frame >= starts[slot]:
                if not allocator.room(Request()):
                    starts[slot] = frame + 60
                    continue
                allocator.open(slot, Request())
                ends[slot] = frame + 12.5 * seconds(chance)
            if slot in ends:
                allocator.extend(slot, allocator.length(slot) + stride)
                if frame >= ends[slot]:
                    shortened.append(allocator.forgotten(slot) > max(allocator.length(slot) - 3000, 0))
                    allocator.close(slot)
                    del ends[slot]
        counts.append(len(ends))
    return np.mean(counts[len(counts) // 4 :]), np.mean(shortened)


def test_a_busy_h100_shortens_no_call_of_1_to_2_minutes_and_few_of_mixed_lengths():
    calls, shortened = lines_in_use(1893, 157, lambda chance: chance.uniform(60, 120))
    assert calls >= 150 and not shortened
    assert lines_in_use(1893, 157, lambda chance: chance.expovariate(1 / 90))[1] < 0.1
