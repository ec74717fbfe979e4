"""What an agent knows of its engine and of LiveKit, as load for dispatch and as routes for an operator."""

import asyncio
import logging
from typing import NoReturn

import aiohttp
from aiohttp import web
from livekit.agents import AgentServer
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, generate_latest

from kame_engine.client import EngineClient
from kame_engine.errors import CallError
from kame_engine.protocol import Status

log = logging.getLogger(__name__)

FULL_LOAD = 0.65
"""LiveKit sends nothing to a worker at 0.7, and a caller who gets no agent is never told why."""
POLL_SECONDS = 1


class AgentHealth:
    def __init__(self) -> None:
        self.server: AgentServer | None = None
        """Set once it has registered."""
        self._engine: Status | None = None
        self.registry = CollectorRegistry()
        self.jobs = Counter("kame_agent_jobs", "Rooms that were dispatched here", registry=self.registry)
        for name, meaning, read in (
            ("kame_agent_rooms", "Rooms joined now", lambda: len(self.server.active_jobs) if self.server else 0),
            ("kame_agent_load", "The load reported to LiveKit", self.load),
            ("kame_agent_engine_up", "Whether the engine answers and is ready", lambda: self._engine_ready),
            ("kame_agent_free_slots", "The engine's free slots", lambda: self._engine.free if self._engine else 0),
        ):
            Gauge(name, meaning, registry=self.registry).set_function(read)

    def load(self) -> float:
        engine = self._engine
        if engine is None or engine.overloaded or not engine.total:
            return FULL_LOAD
        return FULL_LOAD * (1 - engine.free / engine.total)

    async def follow(self, engine: EngineClient) -> NoReturn:
        reachable = True
        while True:
            try:
                self._engine = await engine.status()
                if not reachable:
                    log.info("The engine is back")
            except CallError as error:
                self._engine = None
                if reachable:
                    log.warning("%s", error)
            reachable = self._engine is not None
            await asyncio.sleep(POLL_SECONDS)

    async def fault(self) -> str | None:
        """Why a call in a room would not be answered now, if it would not."""
        if self.server is None:
            return "starting"
        if not self._engine_ready:
            return "the engine is not ready"
        # The worker tells of its connection only through its own port.
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.server.worker_info.http_port}/") as connection:
            return None if connection.ok else "LiveKit is lost"

    def app(self) -> web.Application:
        app = web.Application()
        app.router.add_get("/healthz", self._health)
        app.router.add_get("/readyz", self._readiness)
        app.router.add_get("/metrics", self._scrape)
        return app

    @property
    def _engine_ready(self) -> bool:
        return self._engine is not None and self._engine.state == "ready"

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def _readiness(self, request: web.Request) -> web.Response:
        fault = await self.fault()
        return web.Response(status=503, text=fault) if fault else web.Response(text="ready")

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
