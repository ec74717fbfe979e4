"""Admits callers and runs their calls, the same for every route."""

import asyncio
import gc
import logging
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Protocol

import prometheus_client as prometheus

from kame_agent.call import Call, CallOptions, Transport
from kame_agent.metrics import CallMetrics
from kame_agent.settings import Settings
from kame_agent.web.choices import Choices
from kame_engine.client import EngineClient
from kame_engine.errors import CallError
from kame_engine.protocol import Progress, Status

if TYPE_CHECKING:
    from kame_agent.worker.health import AgentHealth

log = logging.getLogger(__name__)

REMOTE_CALLS_PER_CLIENT = 4
GOODBYE_SECONDS = 1
POLL_SECONDS = 0.02
STOPPING = "The server is stopping. Call again once it is back."


class WebTransport(Transport, Protocol):
    name: str

    async def begin(self, call: Call) -> None:
        """Tell the caller that the call is ready, and return when they are."""
        ...

    async def explain(self, reason: CallError) -> None:
        """Tell the caller why the call is refused or over."""
        ...


class Switchboard:
    def __init__(self, settings: Settings, local: bool) -> None:
        self.caller_options = settings.caller_options or ("all" if local else "sampling")
        self.engine: EngineClient | None = None
        """Set as soon as it answers status requests."""
        self.options: CallOptions | None = None
        """Set while calls are taken."""
        self.progress: Progress | None = None
        """What loads after the speaker."""
        self.agent: AgentHealth | None = None
        """Set if calls are taken in LiveKit's rooms too."""
        self._stopping = False
        self.metrics = prometheus.CollectorRegistry()
        self.call_metrics = CallMetrics()
        self._per_client = settings.max_calls_per_client or (None if local else REMOTE_CALLS_PER_CLIENT)
        self._held: Counter[str] = Counter()
        self._cutoffs: set[asyncio.Timeout] = set()
        self._seats = 0
        self._active = prometheus.Gauge("kame_web_active_calls", "Calls now", ["transport"], registry=self.metrics)
        self._ended = prometheus.Counter(
            "kame_web_calls", "Calls, by how they ended", ["transport", "outcome"], registry=self.metrics
        )
        self.refusals = prometheus.Counter("kame_web_refusals", "Requests refused", ["code"], registry=self.metrics)

    @asynccontextmanager
    async def taking_calls(self, options: CallOptions) -> AsyncIterator[None]:
        """Take calls for the length of the block, then tell those in progress that the server is stopping."""
        self.options = options
        try:
            with self.call_metrics.observing():
                yield
        finally:
            self.options, self._stopping = None, True
            for cutoff in self._cutoffs:
                cutoff.reschedule(0)
            with suppress(TimeoutError):
                async with asyncio.timeout(GOODBYE_SECONDS):
                    await self.drain()

    async def drain(self) -> None:
        """Refuse new calls from now on, and return once the last has ended."""
        self._stopping = True
        while self._seats:
            await asyncio.sleep(POLL_SECONDS)

    async def status(self) -> Status:
        """The engine's, but `loading` until everything else that a call needs is ready too."""
        if self._stopping:
            return Status("stopping")
        status = Status("loading")
        if self.engine:
            with suppress(CallError):
                status = await self.engine.status()
        if status.state == "ready" and self.options:
            return status
        return Status("loading", progress=status.progress or self.progress or Progress("Starting"))

    def require_ready(self) -> tuple[EngineClient, CallOptions]:
        if self._stopping:
            raise CallError("stopped", STOPPING)
        if not (self.engine and self.options):
            raise CallError("loading", "The model is still loading. Try again in a moment.")
        return self.engine, self.options

    @contextmanager
    def allowance(self, client: str) -> Iterator[None]:
        """Count the block as one of the client's calls."""
        if self._per_client and self._held[client] >= self._per_client:
            raise CallError(
                "too_many_calls", f"One address may have {self._per_client} calls at once. Hang one up and try again."
            )
        self._held[client] += 1
        try:
            yield
        finally:
            self._held -= Counter([client])

    @asynccontextmanager
    async def open(self, choices: Choices) -> AsyncIterator[Call]:
        engine, options = self.require_ready()
        self._seats += 1
        try:
            async with Call.open(engine, choices.apply(options)) as call:
                yield call
        finally:
            self._seats -= 1
            if not self._seats:
                gc.collect()  # Ended calls hold codecs in cycles, and now the pause reaches no caller.

    async def converse(self, call: Call, transport: WebTransport) -> None:
        """Return when the caller hangs up; raise `CallError` if the call is cut short."""
        log.info("Call %s began over %s", call.id, transport.name)
        outcome = "failed"
        try:
            with self._active.labels(transport.name).track_inprogress(), suppress(ConnectionError):
                async with self._until_stopped():
                    await transport.begin(call)
                    await call.run(transport)
            outcome = "hung_up"
        except CallError as error:
            outcome = error.code
            raise
        finally:
            self._ended.labels(transport.name, outcome).inc()
            log.info("Call %s ended: %s", call.id, outcome)

    @asynccontextmanager
    async def _until_stopped(self) -> AsyncIterator[None]:
        cutoff = asyncio.timeout(None)
        try:
            async with cutoff:
                self._cutoffs.add(cutoff)
                yield
        except TimeoutError:
            if cutoff.expired():
                raise CallError("stopped", STOPPING) from None
            raise
        finally:
            self._cutoffs.discard(cutoff)
