import numpy as np
import pytest

from kame_agent.bench.transport.round_trip import Onsets, round_trips
from kame_engine.frames import silence
from tests.support.audio import tone


def test_an_onset_counts_its_place_in_what_arrived_and_a_tone_counts_once():
    onsets = Onsets()
    onsets.add(np.concatenate([silence(1_200), tone(700, 0.03, 0.4)]), arrived=1)
    onsets.add(tone(700, 0.08, 0.4), arrived=1.08)
    onsets.add(tone(700, 0.08, 0.01), arrived=1.5)
    onsets.add(tone(700, 0.08, 0.4), arrived=2)
    assert onsets.times == pytest.approx([1.05, 2], abs=0.001)


def test_a_lost_tone_is_not_paired_with_the_next_one():
    assert round_trips([0, 0.82, 1.64, 2.46], [0.1, 1.84]) == pytest.approx([0.1, 0.2])
