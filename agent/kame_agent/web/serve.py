"""What `kame serve` does: the routes first, then the speaker, the oracle and the LiveKit agent behind them."""

import asyncio
import gc
import logging
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from kame_agent.fleet.pool import EnginePool
from kame_agent.host import Host
from kame_agent.host.assistants import Assistants
from kame_agent.host.engines import check_fleet, fleet_capabilities, own_engine
from kame_agent.rooms.access import LiveKitAccess
from kame_agent.rooms.local_server import LocalLiveKit
from kame_agent.settings import Settings
from kame_agent.settings.web import SERVE_PORT
from kame_agent.system.extras import require_extra
from kame_agent.system.process import Drain, on_hang_up
from kame_agent.system.tasks import beside
from kame_agent.web.access import Access
from kame_agent.web.app import build_app
from kame_agent.web.link import announce, host_names
from kame_agent.web.tls import tls_context
from kame_agent.web.tunnel import check_tunnel, open_tunnel
from kame_engine.protocol import Capabilities, Progress
from kame_engine.serving.network import listening

if TYPE_CHECKING:
    from kame_agent.rooms.health import AgentHealth

log = logging.getLogger(__name__)


async def serve_everything(settings: Settings, drain: Drain) -> None:
    """Run until cancelled, or until a part fails. Whatever is quick to check is checked before a model loads."""
    async with AsyncExitStack() as stack:
        access = Access(settings)
        host = Host(access.calls)
        assistants = Assistants(settings, host, loopback=access.local)
        on_hang_up(assistants.reload_soon)
        stack.enter_context(host.metrics.of_calls.observing())
        await stack.enter_async_context(host.calls.open(settings))
        if settings.uses_fleet:
            host.engines = EnginePool(settings.engine, settings.engine_token)
            await check_fleet(host.engines)
        if settings.gradio_tunnel:
            check_tunnel(settings)
        if settings.livekit:
            settings = await stack.enter_async_context(_own_livekit(settings))
        elif settings.livekit_url:
            await LiveKitAccess.from_settings(settings).check()
        if settings.has_sip_line:
            await stack.enter_async_context(_sip_line(settings, host, drain))
        await stack.enter_async_context(_routes(settings, access, host))

        loading: Awaitable[Capabilities]
        if host.engines:
            loading = asyncio.ensure_future(fleet_capabilities(host.engines))
        else:
            loading = await stack.enter_async_context(own_engine(settings, host))
        if settings.livekit_url or settings.model_name != "echo":
            # The oracle and the agent need it, and on the loop its import would hold up the page for seconds.
            await asyncio.to_thread(import_module, "livekit.agents")
        health = await stack.enter_async_context(_stand_in(settings, host)) if settings.livekit_url else None
        await stack.enter_async_context(assistants.start(await loading))
        if health:
            host.progress = Progress("Connecting to LiveKit")
            await stack.enter_async_context(_agent(settings, host, health, drain))
        stack.push_async_callback(host.stop)
        host.is_loaded = True
        drain.include(host.drain)
        # Full collections then skip what start-up made, so they are brief, and frequent enough to free ended calls.
        gc.freeze()
        gc.collect()
        host.on_idle = gc.collect  # Ended calls hold codecs in cycles.
        if settings.twilio_auth_token and access.public_url:
            log.info("Give Twilio's numbers this voice webhook: %sapi/twilio", access.public_url)
        log.info("Ready for calls")
        await asyncio.Event().wait()


@asynccontextmanager
async def _own_livekit(settings: Settings) -> AsyncIterator[Settings]:
    livekit = LocalLiveKit()
    async with livekit.serve() as running, beside(running.failure()):
        instead = ", in place of LIVEKIT_URL" if settings.livekit_url else ""
        log.info("A livekit-server for this machine listens at %s%s", livekit.url, instead)
        keys = {"livekit_api_key": livekit.api_key, "livekit_api_secret": livekit.api_secret}
        yield settings.model_copy(update={"livekit_url": livekit.url, **keys})


@asynccontextmanager
async def _routes(settings: Settings, access: Access, host: Host) -> AsyncIterator[None]:
    names = host_names(settings.host)
    tls = tls_context(settings.ssl, names) if settings.ssl else None
    app = build_app(settings, access, host)
    async with listening(app, settings.host, SERVE_PORT if settings.port is None else settings.port, tls) as port:
        log.info("Listening on %s, port %d", settings.host, port)
        if settings.gradio_tunnel:
            access.publish_at(await open_tunnel(names[-1], port, settings.gradio_tunnel_token))
        announce(settings, access, port)
        with access.offering_admin_key(port):
            yield


@asynccontextmanager
async def _sip_line(settings: Settings, host: Host, drain: Drain) -> AsyncIterator[None]:
    require_extra("aiosipua", "sip", "The SIP line")
    from kame_agent.lines.sip.carrier import SipCarrier

    carrier, names = SipCarrier(settings, host), host_names(settings.sip_public_address or settings.sip_address()[0])
    async with carrier.serving(tls_context(settings.sip_ssl, names, "--sip-ssl") if settings.sip_ssl else None):
        drain.include(carrier.drain)
        yield


@asynccontextmanager
async def _stand_in(settings: Settings, host: Host) -> AsyncIterator["AgentHealth"]:
    from kame_agent.rooms.health import AgentHealth
    from kame_agent.rooms.stand_in import stand_in

    health = AgentHealth(host.metrics.of_calls, settings.max_rooms)
    host.checks.append(health.fault)
    host.metrics.registry.register(health.registry)
    async with beside(stand_in(settings, host.options, health)):
        yield health


@asynccontextmanager
async def _agent(settings: Settings, host: Host, health: "AgentHealth", drain: Drain) -> AsyncIterator[None]:
    from kame_agent.rooms.worker import run_agent

    async with beside(run_agent(settings, host, health, drain)):
        await health.registered.wait()
        yield
