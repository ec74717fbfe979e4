"""Serves a speaker over the engine protocol, in this process or in a child."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from yarl import URL

from kame_agent.local.cores import allowed_cores, engine_is_on_cpu, usable_cores
from kame_agent.settings import Settings
from kame_agent.speakers.choice import build_speaker
from kame_agent.speakers.threads import ThreadSharing
from kame_agent.system.children import Announce, Child, run_as_child, start_child
from kame_agent.system.process import Drain
from kame_engine.client import EngineClient
from kame_engine.errors import CallError
from kame_engine.protocol import Progress, Status
from kame_engine.serving.server import EngineServer
from kame_engine.speaker import Speaker

POLL_SECONDS = 0.05


async def serve_speaker(
    settings: Settings, host: str, port: int, announce: Announce, live: bool = True, drain: Drain | None = None
) -> None:
    """Serve the settings' speaker: on its own with a `drain`, and otherwise for a parent that may have an oracle."""
    server = EngineServer(settings.engine_token)
    async with server.listen(host, port) as url:
        if drain:
            drain.include(server.drain)
        announce(url)
        if settings.model_name in (None, "cpu"):
            from kame_agent.speakers.voices import import_plugins  # It takes a third of a second.

            import_plugins(settings)
        await server.run(partial(_build, settings, live, drain is None))


def _build(settings: Settings, live: bool, beside_oracle: bool, report: Callable[[Progress], None]) -> Speaker:
    speaker = build_speaker(settings, live, report, beside_oracle)
    has_local = any(each and each.kind == "local" for each in (settings.provider("stt"), settings.provider("llm")))
    if live and beside_oracle and has_local and engine_is_on_cpu(settings):
        import torch

        most = torch.get_num_threads()
        few = max(min(most, allowed_cores() - usable_cores(beside_engine=True)), 1)
        return ThreadSharing(speaker, few, most, torch.set_num_threads)
    return speaker


@dataclass(frozen=True)
class SpeakerChild:
    child: Child
    client: EngineClient

    async def ready(self) -> Status:
        """Wait until the speaker has loaded, or raise the reason why it could not."""
        failure = asyncio.ensure_future(self.child.failure())
        try:
            while True:
                try:
                    if (status := await self.client.status()).state == "ready":
                        return status
                except CallError:
                    pass  # Busy or gone; if gone, `failure` knows why.
                if (await asyncio.wait([failure], timeout=POLL_SECONDS))[0]:
                    failure.result()
        finally:
            failure.cancel()
            await asyncio.gather(failure, return_exceptions=True)

    async def watch(self) -> NoReturn:
        """Wait for as long as the speaker works, then raise. One that froze has been killed."""

        async def works() -> bool:
            return not (await self.client.status()).stuck

        await self.child.watch(works)


@asynccontextmanager
async def start_speaker(
    settings: Settings, live: bool = True, succeeding: EngineClient | None = None
) -> AsyncIterator[SpeakerChild]:
    """Start the settings' speaker in a child, and yield as soon as it answers status requests.

    It takes the address and token of an engine that it is `succeeding`.
    """
    private = settings.model_copy(update={"engine_token": succeeding.token if succeeding else secrets.token_urlsafe()})
    request = {
        "settings": private.model_dump(mode="json"),
        "live": live,
        "port": URL(succeeding.url).port if succeeding else 0,
    }
    async with start_child("engine", "kame_agent.speakers.host", request) as child:
        yield SpeakerChild(child, EngineClient(child.url, private.engine_token))


async def _serve_parent(request: dict[str, Any], announce: Announce) -> None:
    await serve_speaker(Settings(**request["settings"]), "127.0.0.1", request["port"], announce, request["live"])


if __name__ == "__main__":
    run_as_child(_serve_parent)
