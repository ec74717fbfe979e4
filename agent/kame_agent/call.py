"""One conversation, the same behind every transport."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from kame_agent.events import Event, StateChange
from kame_agent.levels import is_quiet
from kame_agent.oracle.config import OracleConfig
from kame_agent.transcript import AgentSegments
from kame_agent.transports import Transport
from kame_engine import protocol
from kame_engine.client import EngineClient, RemoteCall
from kame_engine.errors import CallError
from kame_engine.protocol import End, Frame, Hint, Sampling

LIVE_WINDOW = 2
"""Frames in flight on a live call. More would be delay, so the rest wait where the transport can shed them."""
MAX_WAITING_EVENTS = 1_024
SPEAKING_HOLD_FRAMES = 8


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
        self._speaker = speaker
        self._options = options
        self._segments = AgentSegments()
        self._events: asyncio.Queue[Event] = asyncio.Queue(MAX_WAITING_EVENTS)
        self._state: StateChange | None = None
        self._speaking_until = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, engine: EngineClient, options: CallOptions) -> AsyncIterator["Call"]:
        """Take a slot, or raise `CallError`, so that a transport can refuse its caller before it sets anything up."""
        async with engine.open(options.sampling, options.live) as speaker:
            yield cls(speaker, options)

    async def hint(self, text: str) -> None:
        """Feed `text` to the oracle stream from the next frame that is sent, in place of any earlier hint."""
        await self._speaker.hint(Hint(uuid.uuid4().hex, text, frame=self._speaker.sent))

    def typed(self, text: str) -> None:
        """Take `text` as a whole turn of the caller's."""

    async def run(self, transport: Transport) -> None:
        """Converse until the transport's frames end and all of them are answered."""
        self._set_state(StateChange("listening"))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._listen(transport))
                publishing = tasks.create_task(self._publish(transport))
                await self._speak(transport)
                await self._events.join()
                publishing.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _listen(self, transport: Transport) -> None:
        window = LIVE_WINDOW if self._options.live else protocol.WINDOW
        async for frame in transport.frames():
            await self._speaker.send(frame)
            await self._speaker.wait_for_room(window)
        await self._speaker.end()

    async def _speak(self, transport: Transport) -> None:
        async for reply in self._speaker.replies():
            if isinstance(reply, Frame):
                if reply.audio is not None:
                    await transport.play(reply.audio)
                self._follow_speech(reply)
                self._emit(*self._segments.add(reply.number, reply.text))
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
        self._set_state(StateChange("speaking" if reply.number < self._speaking_until else "listening"))

    def _set_state(self, state: StateChange) -> None:
        if state != self._state:
            self._state = state
            self._emit(state)

    def _emit(self, *events: Event) -> None:
        for event in events:
            if self._events.full():
                raise CallError("slow_client", "The caller's connection stopped taking events.")
            self._events.put_nowait(event)
