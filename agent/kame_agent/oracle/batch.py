"""Partial and final transcripts from a recogniser that only takes whole clips."""

import asyncio
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from livekit.agents import stt

from kame_agent.conversation.phrases import is_noise
from kame_agent.local.client import in_reply_to, speculative
from kame_agent.oracle.activity import Pcm, Window, audio_frame, windows_in
from kame_agent.oracle.faults import Faults
from kame_agent.system.telemetry import timed_request

BREAK = windows_in(0.2)
TRAIL = windows_in(0.5)
LONG_CLIP = windows_in(6)
"""From this length a clip ends at the next break, which keeps every request short however long the caller talks."""
LONGEST_CLIP = windows_in(20)
LEAST_SPEECH = windows_in(0.13)
MAX_WAITING_CLIPS = 8


@dataclass(eq=False)
class _Clip:
    """Audio that is recognised as one. `spoken` and `known` are where its speech ends, and how far `text` goes."""

    audio: list[Pcm] = field(default_factory=list)
    speech: int = 0
    spoken: int = 0
    known: int = 0
    text: str = ""
    recognised: bool = False
    closed: bool = False
    failures: int = 0

    @property
    def settled(self) -> bool:
        return self.known >= self.spoken or (self.speech < LEAST_SPEECH and self.paused)

    @property
    def paused(self) -> bool:
        """Recognition starts as soon as this holds, in case the turn is over, so that the wait for it is free."""
        return self.closed or len(self.audio) > self.spoken


class BatchTranscriber:
    """Sends an utterance again as it grows, and once more when it pauses."""

    def __init__(
        self, recogniser: stt.STT, faults: Faults, language: str, interval: float, changed: Callable[[], None]
    ) -> None:
        self._recogniser = recogniser
        self._faults = faults
        self._language = language
        self._interval = windows_in(interval)
        self._gap = self._interval
        self._changed = changed
        self._clips = [_Clip()]
        self._asked = ""
        self._due = asyncio.Event()

    @property
    def text(self) -> str:
        return " ".join(clip.text for clip in self._clips if clip.text)

    @property
    def recognised(self) -> bool:
        """Whether the recogniser made anything of the sound, if only a hum."""
        return any(clip.text or clip.recognised for clip in self._clips)

    @property
    def settled(self) -> bool:
        return all(clip.settled for clip in self._clips)

    def begin(self, lead: Iterable[Pcm], asked: str) -> None:
        self._asked = asked
        self._clips[-1].audio.extend(lead)

    def push(self, window: Window, in_utterance: bool) -> None:
        clip = self._clips[-1]
        if not in_utterance or (not window.speech and len(clip.audio) - clip.spoken >= TRAIL):
            return
        clip.audio.append(window.pcm)
        if window.speech:
            clip.speech += 1
            clip.spoken = len(clip.audio)
        if len(clip.audio) >= LONG_CLIP and len(clip.audio) - clip.spoken >= BREAK:
            self._close(clip, len(clip.audio))
        elif len(clip.audio) >= LONGEST_CLIP:
            recent = range(len(clip.audio) - windows_in(2), len(clip.audio))
            self._close(clip, min(recent, key=lambda index: clip.audio[index].std()))
        self._due.set()

    def reset(self) -> None:
        self._clips = [_Clip()]

    async def run(self) -> None:
        request: asyncio.Task[None] | None = None
        asked: tuple[_Clip, int] | None = None
        async with asyncio.TaskGroup() as requests:
            while await self._due.wait():
                self._due.clear()
                if not (clip := self._next_clip()):
                    continue
                if request and asked and not request.done():
                    # Only the end of speech is worth dropping a request for, and only one that stops short of it.
                    if not clip.paused or (asked[0] is clip and asked[1] >= clip.spoken):
                        continue
                    request.cancel()
                # A request made in mid-word is only speculative, so it never counts as having heard the clip's end.
                asked = (clip, len(clip.audio) - (not clip.closed and clip.spoken == len(clip.audio)))
                request = requests.create_task(self._recognise(*asked))
                request.add_done_callback(lambda _: self._due.set())

    def _next_clip(self) -> _Clip | None:
        clip = next((clip for clip in self._clips if not clip.settled), None)
        return clip if clip and (clip.paused or len(clip.audio) - max(clip.known, BREAK) >= self._gap) else None

    def _close(self, clip: _Clip, cut: int) -> None:
        rest = clip.audio[cut:]
        if rest:
            # What was recognised may reach past the cut, so it starts over.
            self._clips[-1] = clip = _Clip(clip.audio[:cut], clip.speech, spoken=cut, text=clip.text)
        clip.closed = True
        self._clips.append(_Clip(rest, speech=len(rest), spoken=len(rest)))
        if len(waiting := [each for each in self._clips if not each.settled]) > MAX_WAITING_CLIPS:
            waiting[0].known = waiting[0].spoken
            self._faults.failed(TimeoutError("It is too far behind the caller, so some speech was dropped."))

    async def _recognise(self, clip: _Clip, length: int) -> None:
        speculative.set(length < clip.spoken)
        in_reply_to.set(self._asked)
        await self._faults.wait()
        started = time.monotonic()
        try:
            with timed_request("stt"):
                async with asyncio.timeout(self._faults.timeout):
                    audio = audio_frame(clip.audio[:length])
                    event = await self._recogniser.recognize(audio, conn_options=self._faults.once)
        except Exception as error:
            clip.failures += 1
            if self._faults.failed(error, clip.failures):
                return
        else:
            self._faults.succeeded()
            text = event.alternatives[0].text.strip() if event.alternatives else ""
            clip.text, clip.recognised = "" if is_noise(text, self._language) else text, bool(text)
            # Partials get a third of a slow recogniser's time at most.
            self._gap = max(self._interval, windows_in(3 * (time.monotonic() - started)))
        clip.known = length
        self._changed()
