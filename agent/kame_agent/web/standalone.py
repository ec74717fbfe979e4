"""An agent on its own, with its engines elsewhere: what `kame agent` does."""

import logging
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from aiohttp import web
from yarl import URL

from kame_agent.fleet.pool import EnginePool
from kame_agent.host import Host
from kame_agent.host.assistants import Assistants
from kame_agent.host.engines import check_fleet, fleet_capabilities
from kame_agent.rooms.access import LiveKitAccess
from kame_agent.settings import Settings
from kame_agent.system.process import Drain, on_hang_up
from kame_agent.system.tasks import beside
from kame_agent.web.access import Access
from kame_agent.web.admin import AdminRoutes
from kame_agent.web.guard import PROBES, guarded_app
from kame_agent.web.link import calls_link, host_names
from kame_agent.web.page import Page
from kame_engine.serving.network import authority, listening

if TYPE_CHECKING:
    from kame_agent.rooms.health import AgentHealth

log = logging.getLogger(__name__)


async def serve_agent(settings: Settings, drain: Drain) -> None:
    livekit, access = LiveKitAccess.from_settings(settings), Access(settings)
    host = Host(access.calls)
    engines = host.engines = EnginePool(settings.engine, settings.engine_token)
    assistants = Assistants(settings, host)
    on_hang_up(assistants.reload_soon)
    await check_fleet(engines)
    await livekit.check()
    # The framework takes seconds to import, which a wrong address or key need not wait for.
    from kame_agent.rooms.health import AgentHealth
    from kame_agent.rooms.stand_in import stand_in
    from kame_agent.rooms.worker import run_agent

    health = AgentHealth(host.metrics.of_calls, settings.max_rooms)
    async with AsyncExitStack() as stack:
        stack.enter_context(host.metrics.of_calls.observing())
        await stack.enter_async_context(host.calls.open(settings))
        app = _app(AdminRoutes(settings, access, host), health)
        port = await stack.enter_async_context(listening(app, settings.host, settings.port or 0))
        log.info("/healthz, /readyz and /metrics are at http://%s", authority(settings.host, port))
        stack.enter_context(access.offering_admin_key(port))
        if settings.log_format != "json":  # A collector must get only JSON, and no key. `kame calls` still finds it.
            root = URL.build(scheme="http", host=host_names(settings.host)[0], port=port)
            print(calls_link(access, root), flush=True)
        await stack.enter_async_context(beside(stand_in(settings, host.options, health)))
        await stack.enter_async_context(assistants.start(await fleet_capabilities(engines)))
        host.is_loaded = True
        await run_agent(settings, host, health, drain)


def _app(admin: AdminRoutes, health: "AgentHealth") -> web.Application:
    app = guarded_app(admin.access, unguarded=(*PROBES, "/metrics"))
    health.add_routes(app)
    admin.add_to(app)
    app.router.add_get("/{name:calls|icon.svg|assets/.*}", Page(None, admin.access, None).file)
    return app
