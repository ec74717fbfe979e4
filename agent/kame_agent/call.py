"""One conversation, the same behind every transport."""

import asyncio
import logging
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Protocol

from kame_agent.announcer import Announcer, is_sounding
from kame_agent.events import Draft, Event, ToolCall, TranscriptUpdate
from kame_agent.floor import Floor
from kame_agent.levels import is_quiet
from kame_agent.oracle_config import OracleConfig, Usage
from kame_agent.pacer import abridge
from kame_agent.recording import Recording
from kame_agent.telemetry import call_id, observe
from kame_agent.transcript import AgentSegments, new_segment_id
from kame_engine import protocol
from kame_engine.client import OpenCall, SlotSource
from kame_engine.errors import CallError
from kame_engine.frames import FRAME_SECONDS, Samples, frame_time
from kame_engine.protocol import End, Frame, Hint, HintUsed, Sampling

if TYPE_CHECKING:
    from kame_agent.oracle.tandem import Tandem

log = logging.getLogger(__name__)

LIVE_WINDOW = 2
"""Frames in flight on a live call. More would be delay, so the rest wait where the transport can shed them."""
MAX_WAITING_EVENTS = 1_024
MAX_TYPED_CHARS = 2_000
MAX_INSTRUCTION_CHARS = 16_000
VOICE_SECONDS = 10
DUPLEX_LAG_FRAMES = 12
"""A duplex model may get through a short hint before it starts to speak."""


class Transport(Protocol):
    def frames(self) -> AsyncIterator[Samples]:
        """The caller's audio, a frame at a time, until they hang up. It is read only as fast as the speaker answers.

        A live transport that is behind gives a longer piece, which is recognised whole and abridged for the speaker.
        """
        ...

    async def play(self, frame: Samples) -> None:
        """Take a frame of the agent's audio. Waiting here holds the call back, so a paced transport never does."""
        ...

    async def publish(self, event: Event) -> None:
        """Deliver an event. Events come in order, on a task apart from audio."""
        ...


@dataclass(frozen=True)
class CallOptions:
    sampling: Sampling = field(default_factory=Sampling)
    live: bool = True
    instructions: str | None = None
    greeting: str | None = None
    oracle: OracleConfig | None = None
    show_drafts: bool = False
    """Whether drafts and tool calls are among the events."""
    facts: tuple[str, ...] = ()
    """Sentences for the LLM about this call."""
    voice: Callable[[str], Awaitable[Samples]] | None = None
    notice: tuple[str, Samples | None] | None = None
    """What `Call.say` says ahead of the greeting."""
    max_seconds: float | None = None
    record: Path | None = None


class Call:
    """`async with Call.open(engine, options) as call: await call.run(transport)`."""

    def __init__(self, id: str, speaker: OpenCall, options: CallOptions) -> None:
        self.id = id
        self.capabilities = speaker.capabilities
        self.usage = Usage()
        self.oracle: Tandem | None = None
        self._speaker = speaker
        self._options = options
        self._segments = AgentSegments()
        self._floor = Floor()
        self._announcer = Announcer()
        self._recording: Recording | None = None
        self._events: asyncio.Queue[Event] = asyncio.Queue(MAX_WAITING_EVENTS)
        self._overflowed = False
        self._in_flight: deque[tuple[Samples, float]] = deque()
        self._unused_hint: str | None = None

    @classmethod
    @asynccontextmanager
    async def open(cls, engine: SlotSource, options: CallOptions) -> AsyncIterator["Call"]:
        """Take a slot, or raise `CallError`, so that a transport can refuse its caller before it sets anything up."""
        async with AsyncExitStack() as stack:
            stack.callback(call_id.set, call_id.get())
            call_id.set(id := uuid.uuid4().hex[:12])
            call = cls(id, await stack.enter_async_context(engine.open(options.sampling, options.live)), options)
            if options.record:
                recording = Recording.open(options.record, call.id, call.capabilities.model)
                call._recording = await stack.enter_async_context(recording)
            if options.oracle:
                from kame_agent.oracle.tandem import CallSide, Tandem

                instructions = options.instructions and options.instructions[:MAX_INSTRUCTION_CHARS]
                say = call.say if options.voice else None
                side = CallSide(call.capabilities, instructions, options.facts, call.usage, call._now, call._emit, say)
                call.oracle = await stack.enter_async_context(Tandem.open(options.oracle, side))
                stack.callback(call._log_usage)
            if not options.notice:
                await call._greet()
            yield call

    @property
    def busy(self) -> bool:
        """Whether a turn is being heard or drafted, or the CPU voice has more to say."""
        return self.oracle is not None and self.oracle.busy

    @property
    def idle_seconds(self) -> float:
        """How long the caller has been silent, not counting the time in which the agent thought or spoke."""
        return frame_time(self._floor.idle_frames)

    async def hint(self, text: str) -> None:
        """Feed `text` to the oracle stream from the next frame that is sent, in place of any earlier hint."""
        hint = Hint(uuid.uuid4().hex, text, frame=self._speaker.sent)
        if self.oracle:
            self.oracle.say(hint)
        else:
            self._unused_hint = hint.id if text else None
            await self._speaker.hint(hint)

    async def say(self, text: str, audio: Samples | None = None) -> None:
        """Speak exactly `text`, with the speaker muted. With no audio and no voice, it can only be a hint."""
        if audio is None and self._options.voice:
            try:
                async with asyncio.timeout(VOICE_SECONDS):
                    audio = await self._options.voice(text)
            except Exception as error:
                log.warning("The voice failed (%s), so its words are only a hint.", type(error).__name__)
        if audio is not None:
            await self._announcer.play(text, audio)
        elif self.capabilities.oracle:
            await self.hint(text[: protocol.MAX_HINT_CHARS])
            await self.settle(VOICE_SECONDS + len(text) * FRAME_SECONDS)

    async def settle(self, limit_seconds: float) -> None:
        """Return once whatever the agent was about to say has been said."""
        patience = DUPLEX_LAG_FRAMES if self.capabilities.kind == "duplex" else 1
        last_busy = self._speaker.answered
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_seconds):
                while self._speaker.answered - last_busy < patience:
                    await asyncio.sleep(FRAME_SECONDS)
                    pending = self.oracle.has_more_to_say if self.oracle else self._unused_hint
                    if pending or self._floor.state.state == "speaking":
                        last_busy = self._speaker.answered

    def typed(self, text: str) -> None:
        """Take `text` as a whole turn of the caller's."""
        if not (text := " ".join(text[:MAX_TYPED_CHARS].encode(errors="replace").decode().split())):
            return
        update = TranscriptUpdate("user", new_segment_id(), text, True, self._now(), self._now(), typed=True)
        self._floor.caller_spoke()
        self._emit(update)
        if self.oracle:
            self.oracle.typed(update)

    async def run(self, transport: Transport) -> None:
        """Converse until the transport's frames end and all of them are answered."""
        self._emit(self._floor.state)
        try:
            async with asyncio.TaskGroup() as tasks:
                aside = []
                if notice := self._options.notice:
                    aside.append(tasks.create_task(self._give_notice(*notice)))
                if limit := self._options.max_seconds:
                    aside.append(tasks.create_task(_time_out(limit)))
                tasks.create_task(self._listen(transport))
                publishing = tasks.create_task(self._publish(transport))
                if self.oracle:
                    aside.append(tasks.create_task(self.oracle.run()))
                await self._speak(transport)
                for task in aside:
                    task.cancel()
                await self._events.join()
                publishing.cancel()
        except ExceptionGroup as group:
            error = group.exceptions[0]
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from None

    async def _give_notice(self, text: str, audio: Samples | None) -> None:
        await self.say(text, audio)
        while self._announcer.muting:
            await asyncio.sleep(FRAME_SECONDS)
        if not self.busy:  # Otherwise the caller has begun, and an answer is worth more.
            await self._greet()

    async def _greet(self) -> None:
        if self._options.greeting and self.capabilities.oracle:
            await self.hint(self._options.greeting[: protocol.MAX_HINT_CHARS])

    async def _listen(self, transport: Transport) -> None:
        window = LIVE_WINDOW if self._options.live else protocol.WINDOW
        async for audio in transport.frames():
            frame = abridge(audio)
            if self.oracle and (hint := await self.oracle.hear(audio, self._announcer.muting)):
                await self._speaker.hint(replace(hint, frame=self._speaker.sent))
            detected = self.oracle.caller_speaking if self.oracle else None
            if not is_quiet(frame) if detected is None else detected:
                self._floor.caller_spoke()
            self._in_flight.append((frame, time.monotonic()))
            await self._speaker.send(frame)
            await self._speaker.wait_for_room(window)
        if self.oracle:
            await self.oracle.finish(patiently=not self._options.live)
        await self._speaker.end()

    async def _speak(self, transport: Transport) -> None:
        async for reply in self._speaker.replies():
            if self._overflowed:
                raise CallError("slow_client", "The caller's connection stopped taking events.")
            if isinstance(reply, Frame):
                frame = self._announcer.cover(reply)
                self._account_for(frame)
                if frame.audio is not None:
                    await transport.play(frame.audio)
                self._follow(frame)
            elif isinstance(reply, HintUsed):
                if self.oracle:
                    self.oracle.used(reply)
                elif reply.id == self._unused_hint:
                    self._unused_hint = None
            elif isinstance(reply, End):
                self._emit(*self._segments.add(max(self._speaker.answered - 1, 0), reply.text))
                self._emit(*self._segments.finish())

    async def _publish(self, transport: Transport) -> None:
        while True:
            await transport.publish(await self._events.get())
            self._events.task_done()

    def _account_for(self, frame: Frame) -> None:
        heard, sent_at = self._in_flight.popleft()
        observe("frames")
        if self._options.live and time.monotonic() - sent_at > FRAME_SECONDS:
            observe("late_frames")
        if self._recording:
            self._recording.add_audio(heard, frame.audio)

    def _follow(self, frame: Frame) -> None:
        if self.oracle:
            self.oracle.spoke(frame.text)
        before = self._floor.state
        self._floor.advance(is_sounding(frame), thinking=self.oracle is not None and self.oracle.thinking)
        if self._floor.state != before:
            self._emit(self._floor.state)
        self._emit(*self._segments.add(frame.number, frame.text))

    def _now(self) -> float:
        return frame_time(self._speaker.sent)

    def _emit(self, *events: Event) -> None:
        """Never raises, since tools and transports call it too; the next frame ends a call that has overflowed."""
        for event in events:
            if self._recording and isinstance(event, TranscriptUpdate):
                self._recording.add_segment(event)
            if self._events.full():
                self._overflowed = True
            elif self._options.show_drafts or not isinstance(event, Draft | ToolCall):
                self._events.put_nowait(event)

    def _log_usage(self) -> None:
        if (usage := self.usage).requests:
            counts = (usage.requests, usage.prompt_tokens, usage.completion_tokens)
            log.info("Call %s made %d LLM requests: %d tokens in, %d out", self.id, *counts)


async def _time_out(seconds: float) -> NoReturn:
    await asyncio.sleep(seconds)
    raise CallError("time_limit", f"The call reached this server's limit of {seconds:g} s. Start another.")
