"""A live call that outlives its engine. Whoever holds it sees one unbroken run of frames and reports."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace

from kame_agent.fleet.ledger import HintLedger
from kame_agent.fleet.leg import FROZEN_SECONDS, FrozenError, Leg
from kame_agent.levels import is_quiet
from kame_agent.telemetry import observe
from kame_engine.client import OpenCall
from kame_engine.errors import CallError
from kame_engine.frames import Samples, silence
from kame_engine.protocol import End, Frame, Hint, HintUsed, Message

log = logging.getLogger(__name__)

GIVE_UP_SECONDS = 2.0
"""From the loss. It leaves time to tell a phone's caller within 3 s."""
RETRY_SECONDS = 0.1
MAX_MOVES = 3
"""Within `MOVES_SECONDS`. A call that brings its engines down must not get to all of them."""
MOVES_SECONDS = 30
OPENING_FRAMES = 50
"""A duplex model greets whoever it meets, so a new one is muted for this long, or until it has something to answer."""
_ENGINE_FAULTS = ("lost", "stopped", "failed")


class MovingCall(OpenCall):
    """Between engines each frame is answered with silence, so the caller is still heard and no delay builds up."""

    def __init__(self, leg: Leg, find: Callable[[Leg], Awaitable[Leg]]) -> None:
        """`find` opens a leg in place of the one that it is given, or raises `CallError`."""
        super().__init__(leg.call.capabilities)
        self._find = find
        self._leg: Leg | None = leg
        self._ledger = HintLedger(self.capabilities.kind == "duplex")
        # Bounded by the window, since a frame counts as unanswered until it is read from here.
        self._inbox: asyncio.Queue[Message | Exception] = asyncio.Queue()
        self._writing = asyncio.Lock()
        self._delivered = self._first_frame = self._muted_until = 0
        self._ended = self._has_spoken = self._needs_space = False
        self._moves: deque[float] = deque(maxlen=MAX_MOVES)
        self._closing: set[asyncio.Future[None]] = set()
        self._following = asyncio.create_task(self._follow(leg))

    async def send(self, audio: Samples) -> None:
        await self.wait_for_room()
        async with self._writing:
            self.sent += 1
            if self._muted_until > self._delivered and not is_quiet(audio):
                self._muted_until = 0
            if self._leg:
                await self._leg.call.send(audio)
            else:
                self._answer_with_silence()

    async def hint(self, hint: Hint) -> None:
        async with self._writing:
            if self.capabilities.oracle and self._ledger.add(hint, self.sent) and self._leg:
                await self._forward(self._leg, hint)

    async def end(self) -> None:
        async with self._writing:
            self._ended = True
            if self._leg:
                await self._leg.call.end()

    async def aclose(self) -> None:
        self._following.cancel()
        self._leave()
        await asyncio.wait([self._following, *self._closing])

    async def _next_message(self) -> Message:
        if isinstance(message := await self._inbox.get(), Exception):
            raise message
        return message

    async def _follow(self, first: Leg) -> None:
        leg: Leg | None = first
        try:
            while leg and (fault := await self._relay(leg)):
                leg = await self._move(leg, fault)
        except Exception as error:
            self._inbox.put_nowait(error)

    async def _relay(self, leg: Leg) -> CallError | None:
        """Pass the leg's replies on until its end, or until a fault of its engine's, which is returned."""
        tasks = [asyncio.create_task(self._read(leg)), asyncio.create_task(leg.watch())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except CallError as error:
            if error.code not in _ENGINE_FAULTS:
                raise
            return error
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return None

    async def _read(self, leg: Leg) -> None:
        async for reply in leg.call.replies():
            if isinstance(reply, Frame):
                self._deliver(self._continued(reply))
            elif isinstance(reply, HintUsed):
                self._deliver(*self._ledger.used(reply, self._delivered))
            else:
                self._deliver(reply)

    def _continued(self, reply: Frame) -> Frame:
        """An engine's frame as the next of the whole call."""
        number, text = self._delivered, reply.text
        if number < self._muted_until or (self._moves and reply.audio is None):
            return Frame(number, silence())
        if text and self._needs_space:
            text, self._needs_space = f" {text.lstrip()}", False
        self._has_spoken |= bool(text)
        return Frame(number, reply.audio, text)

    def _deliver(self, *messages: Message) -> None:
        for message in messages:
            if isinstance(message, Frame):
                self._delivered += 1
                self._ledger.spoke(message)
            self._inbox.put_nowait(message)

    def _answer_with_silence(self) -> None:
        while self._delivered < self.sent:
            self._deliver(Frame(self._delivered, silence()))

    async def _move(self, old: Leg, fault: CallError) -> Leg | None:
        lost_at = time.monotonic() - (FROZEN_SECONDS if isinstance(fault, FrozenError) else 0)
        self._leave()
        self._ledger.interrupt(self._delivered)
        self._answer_with_silence()
        log.warning("Lost the engine at %s: %s", old.engine.url, fault)
        if len(self._moves) == MAX_MOVES and lost_at - self._moves[0] < MOVES_SECONDS:
            raise fault
        self._moves.append(lost_at)
        try:
            async with asyncio.timeout(lost_at + GIVE_UP_SECONDS - time.monotonic()):
                new = await self._search(old)
        except TimeoutError:
            raise CallError(fault.code, f"{fault} No engine had room for the call, or answered in time.") from None
        if new is None:
            self._deliver(*self._ledger.close(), End())
            return None
        await self._attach(new)
        observe("failover_seconds", seconds := time.monotonic() - lost_at)
        log.info("Moved to the engine at %s in %.2f s", new.engine.url, seconds)
        return new

    async def _search(self, old: Leg) -> Leg | None:
        """None if the call ends first."""
        while not self._ended:
            try:
                return await self._find(old)
            except CallError:
                await asyncio.sleep(RETRY_SECONDS)
        return None

    async def _attach(self, leg: Leg) -> None:
        # Nothing holds the lock for long between engines, so no frame or hint comes between these lines.
        async with self._writing:
            self._leg, self._first_frame, self._needs_space = leg, self.sent, self._has_spoken
            self._muted_until = self.sent + OPENING_FRAMES if self.capabilities.kind == "duplex" else 0
            reports, hints = self._ledger.resume(self.sent)
            self._deliver(*reports)
            for hint in hints:
                await self._forward(leg, hint)
            if self._ended:
                await leg.call.end()

    async def _forward(self, leg: Leg, hint: Hint) -> None:
        frame = None if hint.frame is None else max(hint.frame - self._first_frame, 0)
        if hint.text:
            self._muted_until = min(self._muted_until, hint.frame or 0)
        await leg.call.hint(replace(hint, frame=frame))

    def _leave(self) -> None:
        """In the background, since a frozen engine doesn't answer a goodbye either."""
        if self._leg:
            self._closing.add(closing := asyncio.ensure_future(self._leg.close()))
            closing.add_done_callback(self._closing.discard)
            self._leg = None
