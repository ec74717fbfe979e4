"""Telling sound from silence."""

import numpy as np

from kame_engine.frames import Samples

QUIET_LEVEL = 0.005
"""-46 dBFS: above a codec's noise, and below soft speech."""


def level(audio: Samples) -> float:
    return float(np.sqrt(np.dot(audio, audio) / max(len(audio), 1)))


def is_quiet(audio: Samples) -> bool:
    return level(audio) < QUIET_LEVEL
