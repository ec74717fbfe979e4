"""One conversation, the same behind every transport."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from kame_agent.events import Draft, Event, StateChange, ToolCall, TranscriptUpdate
from kame_agent.levels import is_quiet
from kame_agent.oracle.config import OracleConfig, Usage
from kame_agent.transcript import AgentSegments, new_segment_id
from kame_agent.transports import Transport
from kame_engine import protocol
from kame_engine.client import EngineClient, RemoteCall
from kame_engine.errors import CallError
from kame_engine.frames import frame_time
from kame_engine.protocol import End, Frame, Hint, HintUsed, Sampling

if TYPE_CHECKING:
    from kame_agent.oracle.tandem import Tandem

log = logging.getLogger(__name__)

LIVE_WINDOW = 2
"""Frames in flight on a live call. More would be delay, so the rest wait where the transport can shed them."""
MAX_WAITING_EVENTS = 1_024
SPEAKING_HOLD_FRAMES = 8
MAX_TYPED_CHARS = 2_000
MAX_INSTRUCTION_CHARS = 16_000


@dataclass(frozen=True)
class CallOptions:
    sampling: Sampling = field(default_factory=Sampling)
    live: bool = True
    instructions: str | None = None
    greeting: str | None = None
    oracle: OracleConfig | None = None
    show_drafts: bool = False
    """Whether drafts and tool calls are among the events."""


class Call:
    """`async with Call.open(engine, options) as call: await call.run(transport)`."""

    def __init__(self, speaker: RemoteCall, options: CallOptions) -> None:
        self.id = uuid.uuid4().hex[:12]
        self.capabilities = speaker.capabilities
        self.usage = Usage()
        self._speaker = speaker
        self._options = options
        self._segments = AgentSegments()
        self._events: asyncio.Queue[Event] = asyncio.Queue(MAX_WAITING_EVENTS)
        self._state: StateChange | None = None
        self._speaking_until = 0
        self._overflowed = False
        self._tandem: Tandem | None = None

    @classmethod
    @asynccontextmanager
    async def open(cls, engine: EngineClient, options: CallOptions) -> AsyncIterator["Call"]:
        """Take a slot, or raise `CallError`, so that a transport can refuse its caller before it sets anything up."""
        async with engine.open(options.sampling, options.live) as speaker, AsyncExitStack() as stack:
            call = cls(speaker, options)
            if options.oracle:
                from kame_agent.oracle.tandem import Tandem

                instructions = options.instructions and options.instructions[:MAX_INSTRUCTION_CHARS]
                call._tandem = await stack.enter_async_context(
                    Tandem.open(options.oracle, instructions, speaker.capabilities, call.usage, call._now, call._emit)
                )
                stack.callback(call._log_usage)
            if options.greeting and speaker.capabilities.oracle:
                await call.hint(options.greeting[: protocol.MAX_HINT_CHARS])
            yield call

    @property
    def busy(self) -> bool:
        """Whether a turn is being heard or drafted, or the CPU voice has more to say."""
        return self._tandem is not None and self._tandem.busy

    async def hint(self, text: str) -> None:
        """Feed `text` to the oracle stream from the next frame that is sent, in place of any earlier hint."""
        hint = Hint(uuid.uuid4().hex, text, frame=self._speaker.sent)
        if self._tandem:
            self._tandem.say(hint)
        else:
            await self._speaker.hint(hint)

    def typed(self, text: str) -> None:
        """Take `text` as a whole turn of the caller's."""
        if not (text := " ".join(text[:MAX_TYPED_CHARS].encode(errors="replace").decode().split())):
            return
        update = TranscriptUpdate("user", new_segment_id(), text, True, self._now(), self._now(), typed=True)
        self._emit(update)
        if self._tandem:
            self._tandem.typed(update)

    async def run(self, transport: Transport) -> None:
        """Converse until the transport's frames end and all of them are answered."""
        self._set_state(StateChange("listening"))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._listen(transport))
                publishing = tasks.create_task(self._publish(transport))
                thinking = tasks.create_task(self._tandem.run()) if self._tandem else None
                await self._speak(transport)
                if thinking:
                    thinking.cancel()
                await self._events.join()
                publishing.cancel()
        except ExceptionGroup as group:
            error = group.exceptions[0]
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise error from None

    async def _listen(self, transport: Transport) -> None:
        window = LIVE_WINDOW if self._options.live else protocol.WINDOW
        async for frame in transport.frames():
            if self._tandem and (hint := await self._tandem.hear(frame)):
                await self._speaker.hint(replace(hint, frame=self._speaker.sent))
            await self._speaker.send(frame)
            await self._speaker.wait_for_room(window)
        if self._tandem:
            await self._tandem.finish(patiently=not self._options.live)
        await self._speaker.end()

    async def _speak(self, transport: Transport) -> None:
        async for reply in self._speaker.replies():
            if self._overflowed:
                raise CallError("slow_client", "The caller's connection stopped taking events.")
            if isinstance(reply, Frame):
                if reply.audio is not None:
                    await transport.play(reply.audio)
                if self._tandem:
                    self._tandem.spoke(reply.text)
                self._follow_speech(reply)
                self._emit(*self._segments.add(reply.number, reply.text))
            elif isinstance(reply, HintUsed) and self._tandem:
                self._tandem.used(reply)
            elif isinstance(reply, End):
                self._emit(*self._segments.add(max(self._speaker.answered - 1, 0), reply.text))
                self._emit(*self._segments.finish())

    async def _publish(self, transport: Transport) -> None:
        while True:
            await transport.publish(await self._events.get())
            self._events.task_done()

    def _follow_speech(self, reply: Frame) -> None:
        if reply.text or (reply.audio is not None and not is_quiet(reply.audio)):
            self._speaking_until = reply.number + SPEAKING_HOLD_FRAMES
        if reply.number < self._speaking_until:
            self._set_state(StateChange("speaking"))
        else:
            self._set_state(StateChange("thinking" if self._tandem and self._tandem.thinking else "listening"))

    def _set_state(self, state: StateChange) -> None:
        if state != self._state:
            self._state = state
            self._emit(state)

    def _now(self) -> float:
        return frame_time(self._speaker.sent)

    def _emit(self, *events: Event) -> None:
        """Never raises, since tools and transports call it too; the next frame ends a call that has overflowed."""
        for event in events:
            if self._events.full():
                self._overflowed = True
            elif self._options.show_drafts or not isinstance(event, Draft | ToolCall):
                self._events.put_nowait(event)

    def _log_usage(self) -> None:
        if (usage := self.usage).requests:
            counts = (usage.requests, usage.prompt_tokens, usage.completion_tokens)
            log.info("Call %s made %d LLM requests: %d tokens in, %d out", self.id, *counts)
