"""What an agent knows of its calls, its engines and LiveKit, as load for dispatch and as routes for an operator."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NoReturn

import aiohttp
from aiohttp import web
from livekit.agents import AgentServer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, generate_latest

from kame_agent.conversation.oracle_config import OracleConfig
from kame_agent.fleet.pool import EnginePool, Survey, free_slots, ready
from kame_agent.local.load import oracle_load
from kame_agent.rooms.reports import Report
from kame_agent.system.children import down
from kame_agent.system.metrics import CallMetrics
from kame_engine.errors import CallError

log = logging.getLogger(__name__)

FULL_LOAD = 0.65
"""LiveKit sends nothing to a worker at 0.7, and a caller who gets no agent is never told why."""
POLL_SECONDS = 1
COMING_SECONDS = 15
"""How long a slot is counted for a job that has none yet. A room may stay empty for much longer."""


class AgentHealth:
    """An agent's load, readiness and metrics."""

    def __init__(self, metrics: CallMetrics, max_rooms: int | None = None) -> None:
        self.server: AgentServer | None = None
        """Set once it has registered."""
        self.registered = asyncio.Event()
        self.is_draining = False
        self._metrics = metrics
        self._max_rooms = max_rooms
        self._engines: Survey = {}
        self._oracle_load = 0.0
        self._accepted: dict[str, float] = {}
        self._unsurveyed: set[str] = set()
        self._admitted: set[str] = set()
        self._seated: set[str] = set()
        self.registry = CollectorRegistry()
        self.jobs = Counter("kame_agent_jobs", "Rooms that this agent took", registry=self.registry)
        self.passed = Counter("kame_agent_passed_jobs", "Rooms left to other agents", registry=self.registry)
        self._ended = Counter("kame_agent_calls", "Calls, by how they ended", ["outcome"], registry=self.registry)
        for name, meaning, read in (
            ("kame_agent_rooms", "Rooms joined now", lambda: len(self._running())),
            ("kame_agent_active_calls", "Rooms that hold a slot now", lambda: len(self._seated & self._running())),
            ("kame_agent_load", "The load reported to LiveKit", self.load),
            ("kame_agent_oracle_load", "The local models' load; 1 is saturated", lambda: self._oracle_load),
            ("kame_agent_engine_up", "Engines that answer and are ready", lambda: len(ready(self._engines))),
            ("kame_agent_free_slots", "The engines' free slots", lambda: free_slots(self._engines)),
            ("kame_agent_step_seconds", "The slowest engine's recent step time", self._slowest_step),
        ):
            Gauge(name, meaning, registry=self.registry).set_function(read)

    @property
    def saturated(self) -> bool:
        """Whether this host can take no more, whatever room the engines have."""
        return self._own_load() >= 1

    def load(self) -> float:
        """The load that LiveKit dispatches by. It is read on another thread."""
        total = sum(status.total for status in ready(self._engines))
        used = 1 - free_slots(self._engines) / total if total else 1
        return FULL_LOAD * min(max(used, self._own_load(), self.is_draining), 1)

    def expect(self, job: str) -> None:
        """Count a job from its acceptance, since its process may take seconds to start."""
        self._accepted = {each: self._accepted[each] for each in self._coming()} | {job: time.monotonic()}
        self._unsurveyed.add(job)
        self._admitted = self._rooms()
        self._seated &= self._running()

    def spare_slots(self) -> int:
        """The engines' free slots, less one for each accepted job that no survey has seen, as in a burst."""
        return free_slots(self._engines) - len(self._unsurveyed)

    def take(self, report: Report) -> None:
        self._accepted.pop(report.job, None)
        if report.stage == "seated":
            self._seated.add(report.job)
        else:
            self._seated.discard(report.job)
            self._admitted.discard(report.job)
        if report.outcome:
            self._ended.labels(report.outcome).inc()
        for measure, value in report.measures:
            self._metrics.observe(measure, value)

    async def follow(self, engines: EnginePool, oracles: Sequence[OracleConfig]) -> None:
        await asyncio.gather(self._follow_engines(engines), self._follow_oracle(oracles))

    async def fault(self) -> str | None:
        """Why a call in a room would not be answered now, if it would not."""
        if self.server is None:
            return "starting"
        if self.is_draining:
            return "draining"
        if stopped := down():
            return stopped
        if not ready(self._engines):
            return "no engine is ready"
        # The worker tells of its connection only through its own port.
        try:
            async with aiohttp.request("GET", f"http://127.0.0.1:{self.server.worker_info.http_port}/") as connection:
                return None if connection.ok else "LiveKit is lost"
        except aiohttp.ClientError:
            return "stopping"

    def add_routes(self, app: web.Application) -> None:
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/readyz", self._readiness)
        app.router.add_get("/metrics", self._scrape)

    def _slowest_step(self) -> float:
        return max((status.step_seconds for status in ready(self._engines)), default=0)

    def _running(self) -> set[str]:
        return {each.job.id for each in self.server.active_jobs} if self.server else set()

    def _coming(self) -> set[str]:
        return {job for job, since in self._accepted.copy().items() if time.monotonic() - since < COMING_SECONDS}

    def _rooms(self) -> set[str]:
        """The jobs that count as rooms. One that is killed reports nothing, so each must still be running."""
        return (self._admitted & self._running()) | self._coming()

    def _own_load(self) -> float:
        return max(self._oracle_load, len(self._rooms()) / self._max_rooms if self._max_rooms else 0)

    async def _follow_engines(self, engines: EnginePool) -> NoReturn:
        while True:
            settled = self._unsurveyed - self._coming()
            before, self._engines = self._engines, await engines.survey()
            self._unsurveyed -= settled
            for engine, answer in self._engines.items():
                was_down = isinstance(before.get(engine), CallError)
                if isinstance(answer, CallError) and not was_down:
                    log.warning("%s", answer)
                elif was_down and not isinstance(answer, CallError):
                    log.info("The engine at %s is back", engine.url)
            await asyncio.sleep(POLL_SECONDS)

    async def _follow_oracle(self, oracles: Sequence[OracleConfig]) -> NoReturn:
        while True:
            before, self._oracle_load = self._oracle_load, await oracle_load(*oracles)
            if before < 1 <= self._oracle_load:
                log.warning("The local models are saturated or not answering, so no new call is taken")
            elif self._oracle_load < 1 <= before:
                log.info("The local models have room again")
            await asyncio.sleep(POLL_SECONDS)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def _readiness(self, request: web.Request) -> web.Response:
        fault = await self.fault()
        return web.Response(status=503, text=fault) if fault else web.Response(text="ready")

    async def _scrape(self, request: web.Request) -> web.Response:
        body = generate_latest(self.registry) + generate_latest(self._metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
