"""`kame agent`."""

from typing import Annotated

import typer

from kame_agent.cli.flags import with_settings
from kame_agent.settings import Settings
from kame_agent.settings.livekit import LiveKitSettings
from kame_agent.settings.model import SamplingSettings
from kame_agent.settings.oracle import OracleSettings
from kame_agent.settings.server import ServerSettings

ENGINE = typer.Option(
    metavar="URL",
    help="The engine's address (KAME_ENGINE). Its token is KAME_ENGINE_TOKEN.",
    show_default=LiveKitSettings.model_fields["engine"].default,
)


@with_settings(LiveKitSettings, SamplingSettings, OracleSettings, ServerSettings)
def agent(settings: Settings, engine: Annotated[str | None, ENGINE] = None) -> None:
    """Answer calls in LiveKit rooms, with a model that `kame engine` serves."""
    from kame_agent.process import run_process
    from kame_agent.standalone import serve_agent

    run_process(serve_agent(settings.model_copy(update={"engine": engine or settings.engine})))
