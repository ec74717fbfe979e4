"""Puts exact words in the place of the speaker's own."""

import asyncio
import re
from collections import deque
from dataclasses import replace

import numpy as np

from kame_agent.levels import is_quiet
from kame_engine.frames import FRAME_SAMPLES, Samples, silence
from kame_engine.protocol import Frame

TAIL_FRAMES = 12
"""How long the speaker may stay muted afterwards, so that it doesn't come back in the middle of a word."""


class Announcer:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._frames: deque[tuple[Samples, str]] = deque()
        self._tail = 0
        self._spoke_last = False
        self._played = asyncio.Event()

    @property
    def muting(self) -> bool:
        return bool(self._frames or self._tail)

    async def play(self, text: str, audio: Samples) -> None:
        """Return when `cover` has given out the last frame. Cancelling this cuts the words short."""
        async with self._turn:
            self._played.clear()
            self._frames.extend(_frames_of(text, audio))
            try:
                await self._played.wait()
            finally:
                self._frames.clear()

    def cover(self, reply: Frame) -> Frame:
        """The speaker's frame, or what takes its place."""
        if self._frames:
            audio, text = self._frames.popleft()
            self._tail = TAIL_FRAMES if is_sounding(reply) else 0
            self._spoke_last = True
            if not self._frames:
                self._played.set()
            return replace(reply, audio=audio, text=text)
        self._tail = self._tail - 1 if self._tail and is_sounding(reply) else 0
        if self._tail:
            return replace(reply, audio=silence(), text="")
        if self._spoke_last and reply.text:
            self._spoke_last = False
            return replace(reply, text=f" {reply.text.lstrip()}")
        return reply


def is_sounding(frame: Frame) -> bool:
    return bool(frame.text) or (frame.audio is not None and not is_quiet(frame.audio))


def _frames_of(text: str, audio: Samples) -> list[tuple[Samples, str]]:
    """Words are spread over the audio by their length, so that a transcript holds about what was heard."""
    count = max(-(-len(audio) // FRAME_SAMPLES), 1)
    frames = np.pad(audio, (0, count * FRAME_SAMPLES - len(audio))).reshape(count, FRAME_SAMPLES)
    words = [""] * count
    for word in re.finditer(r"\S+", text):
        words[word.start() * count // len(text)] += f" {word[0]}"
    return list(zip(frames, words, strict=True))
