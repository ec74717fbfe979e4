"""An agent on its own, with its engine elsewhere: what `kame agent` does."""

import asyncio
import logging

from kame_agent.livekit_access import LiveKitAccess
from kame_agent.oracle.setup import call_options, start_oracle
from kame_agent.settings import Settings
from kame_engine.client import EngineClient
from kame_engine.protocol import Capabilities
from kame_engine.serving.network import authority, listening

log = logging.getLogger(__name__)

POLL_SECONDS = 1


async def serve_agent(settings: Settings) -> None:
    access = LiveKitAccess.from_settings(settings)
    engine = EngineClient(settings.engine, settings.engine_token)
    await engine.status()
    await access.check()
    # The framework takes seconds to import, which a wrong address or key need not wait for.
    from kame_agent.worker import run_agent
    from kame_agent.worker.health import AgentHealth

    health = AgentHealth()
    async with listening(health.app(), settings.host, settings.port or 0) as port:
        log.info("/healthz, /readyz and /metrics are at http://%s", authority(settings.host, port))
        async with start_oracle(settings, await _capabilities(engine)) as oracle:
            await run_agent(settings, engine, call_options(settings, oracle), health=health)


async def _capabilities(engine: EngineClient) -> Capabilities:
    capabilities = (await engine.status()).capabilities
    if capabilities is None:
        log.info("Waiting for the engine at %s to load its model", engine.url)
    while capabilities is None:
        await asyncio.sleep(POLL_SECONDS)
        capabilities = (await engine.status()).capabilities
    log.info("The engine at %s runs %s", engine.url, capabilities.model)
    return capabilities
