"""Made-up speech whose every word has a pitch of its own, so that its delay and its loss can be read off an echo."""

from dataclasses import dataclass

import numpy as np

from kame_engine.frames import SAMPLE_RATE
from tests.support.audio import STEP, spectrogram, tone

WORD_SECONDS = 0.2
PERIOD_SECONDS = 0.5
"""No multiple of a frame, so that words fall on each quarter of one in turn."""
AMPLITUDE = 0.2
ROOM_NOISE = 0.001
LOW_VOICE, HIGH_VOICE = range(400, 2_000, 100), range(2_100, 3_700, 100)
ROW_SECONDS = STEP / SAMPLE_RATE
BLUR_SECONDS = 2 * ROW_SECONDS
"""A word's ends are only known to a row each."""


@dataclass(frozen=True)
class Word:
    start: float
    pitch: int


@dataclass(frozen=True)
class Echo:
    """What came back of the word that was spoken at `start`."""

    start: float
    delay: float | None
    lost: float


def script(start, stop, voice=LOW_VOICE):
    starts = np.arange(start, stop, PERIOD_SECONDS)
    return [Word(float(at), voice[number % len(voice)]) for number, at in enumerate(starts)]


def spoken(words, seconds):
    audio = np.random.default_rng(0).normal(0, ROOM_NOISE, round(seconds * SAMPLE_RATE)).astype(np.float32)
    for word in words:
        sound, at = tone(word.pitch, WORD_SECONDS, AMPLITUDE), round(word.start * SAMPLE_RATE)
        audio[at : at + len(sound)] += sound
    return audio


def echoes(words, heard, speed=1.0):
    """`heard` is pieces of audio, each with the time at which it began to play."""
    audio = np.concatenate([piece for _, piece in heard])
    times = np.concatenate([at + np.arange(len(piece)) / SAMPLE_RATE for at, piece in heard])[::STEP]
    loud = spectrogram(audio)[: len(times)] > 0.35 * AMPLITUDE * STEP / 2
    found = []
    for word in words:
        start = word.start / speed
        again = start + len(LOW_VOICE) * PERIOD_SECONDS - WORD_SECONDS
        rows = times[loud[:, word.pitch // 50] & (start - ROW_SECONDS < times) & (times < again)]
        delay = float(rows[0] - start) if len(rows) > 2 else None
        found.append(Echo(start, delay, max(WORD_SECONDS - BLUR_SECONDS - len(rows) * ROW_SECONDS, 0)))
    return found
