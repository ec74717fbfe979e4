"""Telling sound from silence, and scaling samples to and from 16 bits."""

import numpy as np
from numpy.typing import NDArray

from kame_engine.frames import Samples

QUIET_LEVEL = 0.005
"""-46 dBFS: above a codec's noise, and below soft speech."""
PCM16_SCALE = 32_768


def level(audio: Samples) -> float:
    return float(np.sqrt(np.dot(audio, audio) / max(len(audio), 1)))


def is_quiet(audio: Samples) -> bool:
    return level(audio) < QUIET_LEVEL


def from_pcm16(pcm: NDArray[np.int16]) -> Samples:
    return pcm.astype(np.float32) / np.float32(PCM16_SCALE)


def to_pcm16(audio: Samples) -> NDArray[np.int16]:
    scaled = audio * PCM16_SCALE
    return np.rint(scaled, out=scaled).clip(-PCM16_SCALE, PCM16_SCALE - 1, out=scaled).astype(np.int16)
