"""The unit of audio and of time."""

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 24_000
FRAME_SAMPLES = 1_920
FRAME_SECONDS = FRAME_SAMPLES / SAMPLE_RATE

Samples = NDArray[np.float32]
"""Mono audio at `SAMPLE_RATE`, from -1 to 1."""


def silence(samples: int = FRAME_SAMPLES) -> Samples:
    return np.zeros(samples, dtype=np.float32)


def frame_time(frame: int) -> float:
    return round(frame * FRAME_SECONDS, 2)
