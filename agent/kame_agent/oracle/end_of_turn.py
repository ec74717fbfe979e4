"""Judges how long a silence ends the caller's turn, by their sound, their words and their pace."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from livekit import local_inference

from kame_agent.conversation.phrases import agrees, declines, is_backchannel, is_hello, is_pleasantry
from kame_agent.conversation.questions import Expected, expected_reply, is_spelling
from kame_agent.conversation.words import sounds_unfinished, words_of
from kame_agent.oracle.activity import WINDOW_SAMPLES, WINDOW_SECONDS, Pcm, Window, windows_in

AFTER_QUESTION, USUAL, DOUBTFUL, LONGEST = 0.25, 0.5, 0.9, 1.5
AFTER_ANSWER = 0.35
BRIEF_WORDS = 6
DICTATING = 2.3
"""Somebody who reads out a number or spells a word may pause for 2 s."""
JUDGED_SILENCE = windows_in(0.1)
"""How much of a pause the model hears, after the speech."""
HESITATION_SECONDS = 0.3
SLOW_WORDS_A_SECOND = 2
_QUESTION_MARKS = ("?", "\uff1f")
_STOPS = (".", "!", "\u3002", "\uff01")


def silence_needed(
    text: str, sound: float, spoken_seconds: float, longest_pause: float, expected: Expected | None = None
) -> float:
    """The seconds of silence after `text` that end the turn. `sound` is the chance of an end, by the sound alone."""
    asks, words = text.endswith(_QUESTION_MARKS), len(words_of(text))
    # A word or two has too little melody to sound finished, but it may be all that was asked for.
    answers = expected in ("yes_or_no", "detail") and words <= BRIEF_WORDS
    hesitant = longest_pause >= HESITATION_SECONDS or words + 1 < SLOW_WORDS_A_SECOND * spoken_seconds
    # Recognisers put a stop after nearly anything, so only its absence says much.
    certainty = sound + (0.25 if asks or answers else 0 if text.endswith(_STOPS) else -0.15) - 0.2 * hesitant
    needed = float(np.interp(certainty, [0.1, 0.45, 0.62], [LONGEST, DOUBTFUL, AFTER_QUESTION]))
    least = AFTER_QUESTION if asks else AFTER_ANSWER if answers else USUAL
    return max(needed, least, min(1.25 * longest_pause, LONGEST))


@lru_cache(64)
def silence_by_words(text: str, language: str, expected: Expected | None = None) -> float | None:
    """The same, where the words alone decide it: they trail off, or are a set phrase."""
    is_set_phrase = agrees(text, language) or declines(text, language)
    if (
        text
        and not text.endswith(_QUESTION_MARKS)
        and not is_set_phrase
        and (expected == "dictation" or is_spelling(text))
    ):
        return DICTATING
    if sounds_unfinished(text, language):
        return LONGEST
    if is_set_phrase and expected == "yes_or_no":
        return AFTER_ANSWER
    is_formula = any(test(text, language) for test in (agrees, is_backchannel, is_hello, is_pleasantry))
    return USUAL if not text or is_formula else None


class EndOfTurn:
    """Follows one caller. The sound is judged on a thread, by the model that livekit-agents installs."""

    def __init__(self, language: str, judged: Callable[[], None]) -> None:
        local_inference.init_eot()  # It holds up every thread, once, so it is done before any audio flows.
        self._language = language
        self._judged = judged
        self._expected: Expected | None = None
        self._audio: deque[Pcm] = deque(maxlen=local_inference.EOT_MAX_SAMPLES // WINDOW_SAMPLES)
        self._quiet = windows_in(LONGEST) + 1
        self._longest_pause = 0
        self._ending: Pcm | None = None
        self._sound: asyncio.Future[float] | None = None

    def expect(self, asked: str) -> None:
        """Take the agent's last words, as a turn begins."""
        self._expected = expected_reply(asked, self._language)

    def hear(self, window: Window) -> None:
        if window.speech:
            # A caller who goes on just after their turn was ended has hesitated too.
            self._longest_pause = max(self._longest_pause, self._quiet) if self._quiet <= windows_in(LONGEST) else 0
            self._ending = self._sound = None
        self._quiet = 0 if window.speech else self._quiet + 1
        self._audio.append(window.pcm)
        if self._quiet == JUDGED_SILENCE:
            self._ending = np.concatenate(self._audio)

    def patience(self, text: str, spoken_seconds: float, being_answered: bool = False) -> float | None:
        """How many seconds this pause must last to end the turn, or None until its sound has been judged."""
        if needed := silence_by_words(text, self._language, self._expected):
            return needed
        if being_answered:
            return USUAL  # Waiting longer would only make a backchannel part of the question.
        if not self._sound and self._ending is not None:
            self._sound = asyncio.get_running_loop().run_in_executor(None, _chance_of_end, self._ending)
            self._sound.add_done_callback(lambda _: self._judged())
        if not (self._sound and self._sound.done()):
            return None
        longest_pause = self._longest_pause * WINDOW_SECONDS
        return silence_needed(text, self._sound.result(), spoken_seconds, longest_pause, self._expected)


def _chance_of_end(ending: Pcm) -> float:
    with local_inference.EOT() as model:
        return model.predict(ending)
