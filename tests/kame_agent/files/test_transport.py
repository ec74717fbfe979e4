"""The file transport's timing, on a simulated clock."""

import asyncio

import pytest

from kame_agent.files.results import Results
from kame_agent.files.transport import FileTransport, Script
from kame_engine.frames import FRAME_SECONDS
from tests.support import REFERENCE
from tests.support.clock import simulate

RECORDING = REFERENCE / "kame/input.wav"
RECORDED_FRAMES = 64


class BusyUntil:
    def __init__(self, seconds):
        self._seconds = seconds

    @property
    def busy(self):
        return asyncio.get_running_loop().time() < self._seconds


def frame_times(tail, real_time, busy_until=0):
    async def play():
        script = Script({}, 0, tail)
        transport = FileTransport(RECORDING, script, BusyUntil(busy_until), Results(None), real_time, lambda: None)
        return [asyncio.get_running_loop().time() async for _ in transport.frames()]

    return simulate(play())


def test_with_a_recogniser_a_frame_comes_when_it_would_on_a_call():
    expected = [FRAME_SECONDS * (number + 1) for number in range(RECORDED_FRAMES)]
    assert frame_times(0, real_time=True) == pytest.approx(expected, abs=1e-6)


def test_without_one_nothing_waits():
    assert frame_times(0, real_time=False) == pytest.approx([0] * RECORDED_FRAMES, abs=1e-6)


@pytest.mark.parametrize(
    ("tail", "busy_until", "end"), [(None, 0, 13.12), (None, 20, 24), (None, 999, 65.12), (2, 20, 7.12)]
)
def test_only_the_default_tail_waits_for_the_oracle_and_not_for_ever(tail, busy_until, end):
    assert frame_times(tail, True, busy_until)[-1] == pytest.approx(end, abs=0.2)
