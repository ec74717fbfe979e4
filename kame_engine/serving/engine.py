"""Steps a speaker on a thread of its own, for calls that live on an event loop."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Sequence
from types import TracebackType

from kame_engine.errors import CallError
from kame_engine.frames import Samples
from kame_engine.protocol import WINDOW, End, Frame, Hint, HintUsed, Sampling, Status, require
from kame_engine.serving.metrics import EngineMetrics
from kame_engine.serving.scheduler import PAST_THE_WINDOW, Scheduler, Seat
from kame_engine.speaker import Finish, Hear, Reply, Speaker, Work

log = logging.getLogger(__name__)

STEP_SMOOTHING = 0.05
WARNING_SECONDS = 10


class Engine:
    """Use as `async with Engine(speaker) as engine`. Replies go out on the loop while the next step already runs."""

    def __init__(self, speaker: Speaker, metrics: EngineMetrics | None = None) -> None:
        self.capabilities = speaker.capabilities
        self._speaker = speaker
        self._scheduler = Scheduler(speaker.slots)
        self._metrics = metrics or EngineMetrics()
        self._calls: dict[Seat, EngineCall] = {}
        self._changed = threading.Condition(threading.Lock())
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="kame-step", daemon=True)
        self._step_seconds = 0.0
        self._warned_at = -math.inf
        self._metrics.watch(self._scheduler, self.status)

    async def __aenter__(self) -> "Engine":
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        """Set if a step raises. The speaker's state is then unknown, so every call ends and none is taken."""
        self._thread.start()
        return self

    async def __aexit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stop(CallError("stopped", "The engine was stopped."))
        await asyncio.to_thread(self._thread.join)

    def status(self) -> Status:
        with self._changed:
            overloaded = self._scheduler.overloaded(time.monotonic())
            free, total = self._scheduler.free, self._scheduler.total
        return Status("ready", free, total, overloaded, self.capabilities, step_seconds=self._step_seconds)

    def open(self, sampling: Sampling | None = None, live: bool = True) -> "EngineCall":
        if live and self.status().overloaded and time.monotonic() - self._warned_at > WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("The engine is overloaded, so it refuses new calls. Lower --max-calls, or add an engine.")
        with self._changed:
            if self._stopping:
                raise CallError("stopped", "The engine was stopped.")
            seat = self._scheduler.join(sampling or Sampling(), live, time.monotonic())
            self._changed.notify()
        self._metrics.calls.inc()
        self._calls[seat] = EngineCall(self, seat)
        return self._calls[seat]

    def _run(self) -> None:
        while True:
            with self._changed:
                while not self._stopping and not (batch := self._scheduler.next_batch(time.monotonic())):
                    self._changed.wait()
                if self._stopping:
                    return
            started = time.perf_counter()
            try:
                replies = self._speaker.step([work for _, work in batch])
            except Exception as error:
                log.exception("A step failed")
                self._loop.call_soon_threadsafe(self._fail, error)
                return
            self._metrics.step_seconds.observe(seconds := time.perf_counter() - started)
            self._step_seconds += STEP_SMOOTHING * (seconds - self._step_seconds)
            self._loop.call_soon_threadsafe(self._deliver, batch, replies)

    def _deliver(self, batch: Sequence[tuple[Seat, Work]], replies: Sequence[Reply]) -> None:
        self._metrics.frames.inc(sum(isinstance(work, Hear) for _, work in batch))
        for (seat, work), reply in zip(batch, replies, strict=True):
            if call := self._calls.get(seat):
                call._answer(work, reply)

    def _fail(self, error: Exception) -> None:
        self._stop(CallError("failed", "The engine failed; its log says why."))
        self.failure.set_result(error)

    def _stop(self, reason: CallError) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        for call in self._calls.values():
            call._replies.put_nowait(reason)


class EngineCall:
    """One call on an engine in this process. Use it as a context manager, so that its slot comes back."""

    def __init__(self, engine: Engine, seat: Seat) -> None:
        self._engine = engine
        self._seat = seat
        # Bounded by the window: a frame counts as unanswered until its reply is read.
        self._replies: asyncio.Queue[Frame | HintUsed | End | CallError] = asyncio.Queue()
        self._unanswered = 0
        self._answered = 0

    def __enter__(self) -> "EngineCall":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._engine._calls.pop(self._seat, None)
        with self._engine._changed:
            self._engine._scheduler.leave(self._seat)
            self._engine._changed.notify()

    def send(self, audio: Samples) -> None:
        require(self._unanswered < WINDOW, PAST_THE_WINDOW)
        with self._engine._changed:
            self._engine._scheduler.push(self._seat, audio, time.monotonic())
            self._engine._changed.notify()
        self._unanswered += 1

    def hint(self, hint: Hint) -> None:
        with self._engine._changed:
            self._engine._scheduler.hint(self._seat, hint)

    def end(self) -> None:
        with self._engine._changed:
            self._engine._scheduler.end(self._seat)
            self._engine._changed.notify()

    async def replies(self) -> AsyncIterator[Frame | HintUsed | End]:
        """A frame for each one sent, reports on hints, and after `end` an `End`."""
        while True:
            reply = await self._replies.get()
            if isinstance(reply, CallError):
                raise reply
            self._unanswered -= isinstance(reply, Frame)
            yield reply
            if isinstance(reply, End):
                return

    def _answer(self, work: Work, reply: Reply) -> None:
        if isinstance(work, Hear):
            self._replies.put_nowait(Frame(self._answered, reply.audio, reply.text))
            self._answered += 1
        for used in reply.hints_used:
            self._replies.put_nowait(used)
        if isinstance(work, Finish):
            self._replies.put_nowait(End(reply.text))
