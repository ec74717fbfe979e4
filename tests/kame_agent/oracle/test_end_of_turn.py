import asyncio

import numpy as np
import pytest

from kame_agent.oracle.activity import WINDOW_SECONDS, VoiceActivity
from kame_agent.oracle.end_of_turn import EndOfTurn, silence_by_words, silence_needed
from kame_engine.frames import FRAME_SAMPLES, SAMPLE_RATE, silence
from tests.support import SPEECH
from tests.support.audio import read_audio

QUESTION = "Which planet is the largest in our solar system?"


def test_a_question_that_sounds_finished_is_not_kept_waiting_as_long_as_a_statement():
    assert silence_needed(QUESTION, 0.5, 2, 0) == 0.25 and silence_needed("I lost my card.", 0.8, 1, 0) == 0.5


@pytest.mark.parametrize(
    ("text", "sound", "spoken_seconds", "longest_pause"),
    [
        pytest.param(QUESTION, 0.15, 2, 0, id="sound"),
        pytest.param("It was very very", 0.6, 1.5, 0, id="words"),
        pytest.param("He pushed the idea.", 0.6, 3, 0, id="slow"),
        pytest.param(QUESTION, 0.9, 2, 0.7, id="has paused before"),
    ],
)
def test_each_sign_of_hesitation_alone_outlasts_a_pause(text, sound, spoken_seconds, longest_pause):
    assert silence_needed(text, sound, spoken_seconds, longest_pause) > 0.8


def test_a_brief_reply_to_a_narrow_question_is_not_waited_on_but_the_start_of_a_long_one_is():
    assert silence_needed("Monday.", 0.45, 0.6, 0) > 0.8 and silence_needed("Monday.", 0.45, 0.6, 0, "detail") == 0.35
    assert silence_needed("I was thinking that maybe next week.", 0.45, 2, 0, "detail") > 0.8
    assert silence_needed("Yes, I also wanted.", 0.15, 1, 0, "yes_or_no") > 0.8


def test_words_alone_decide_where_they_trail_off_or_are_a_set_phrase():
    texts = ("A table for.", "Yes,", "Yes.", "Hello?", "Okay, thank you.", "Thanks, well.", "Seven.")
    assert [silence_by_words(text, "en") for text in texts] == [1.5, 1.5, 0.5, 0.5, 0.5, None, None]


def test_a_time_of_day_is_not_taken_for_spelling():
    texts = ("11 a.m.", "At 3 p. m.", "B, A, M.", "4 1 1.")
    assert [silence_by_words(text, "en") for text in texts] == [None, None, 2.3, 2.3]


def test_a_yes_or_a_no_that_was_asked_for_is_answered_sooner_and_dictation_is_waited_for():
    replies = ("Yes, please.", "No, thank you.", "Yes, but", "Four.")
    assert [silence_by_words(text, "en", "yes_or_no") for text in replies] == [0.35, 0.35, 1.5, None]
    replies = ("Five five two.", "No.", "Which one?")
    assert [silence_by_words(text, "en", "dictation") for text in replies] == [2.3, None, None]


async def patience_after(audio):
    judged = asyncio.Event()
    activity, judge, spoken = VoiceActivity(), EndOfTurn("en", judged.set), 0
    for frame in np.pad(audio, (0, 5 * FRAME_SAMPLES - len(audio) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES):
        for window in await activity.windows(frame):
            judge.hear(window)
            spoken += window.speech * WINDOW_SECONDS
    await activity.aclose()
    assert judge.patience(QUESTION, spoken) is None
    await judged.wait()
    return judge.patience(QUESTION, spoken)


async def test_the_same_words_are_waited_on_if_they_sound_cut_off_or_the_caller_has_paused_before():
    whole = read_audio(SPEECH / "04.wav")
    assert await patience_after(whole) < 0.3
    assert min([await patience_after(whole[: round(seconds * SAMPLE_RATE)]) for seconds in (1, 1.4, 1.8)]) > 0.8
    assert await patience_after(np.insert(whole, SAMPLE_RATE, silence(round(0.7 * SAMPLE_RATE)))) > 0.8
