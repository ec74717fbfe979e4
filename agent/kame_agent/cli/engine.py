"""`kame engine`."""

from kame_agent.cli.flags import with_settings
from kame_agent.settings import Settings
from kame_agent.settings.model import ModelSettings
from kame_agent.settings.oracle import VoiceSettings
from kame_agent.settings.server import ServerSettings


@with_settings(ModelSettings, VoiceSettings, ServerSettings)
def engine(settings: Settings) -> None:
    """Serve a model to agents, over the engine protocol: one process for each GPU, on consecutive ports."""
    from kame_agent.fleet.supervisor import serve_engines
    from kame_agent.process import run_server

    run_server(serve_engines, settings)
