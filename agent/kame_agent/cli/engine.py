"""`kame engine`."""

from kame_agent.cli.flags import with_settings
from kame_agent.settings import Settings
from kame_agent.settings.model import ModelSettings
from kame_agent.settings.oracle import VoiceSettings
from kame_agent.settings.server import ServerSettings

DEFAULT_PORT = 8999


@with_settings(ModelSettings, VoiceSettings, ServerSettings)
def engine(settings: Settings) -> None:
    """Serve a model to agents, over the engine protocol."""
    from kame_agent.process import run_process
    from kame_agent.speakers.host import serve_speaker

    run_process(serve_speaker(settings, settings.host, DEFAULT_PORT if settings.port is None else settings.port))
