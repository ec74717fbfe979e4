"""KAME as the model of an `AgentSession`. docs/plugin.md describes it."""

import logging
from importlib.metadata import version

from livekit.agents import Plugin
from livekit.plugins.kame.defaults import room_options
from livekit.plugins.kame.model import DuplexModel
from livekit.plugins.kame.session import DuplexSession

from kame_agent.tools import confirm, read_only
from kame_engine.errors import CallError, KameError

__all__ = ["CallError", "DuplexModel", "DuplexSession", "KameError", "confirm", "read_only", "room_options"]
__version__ = version("kame-agent")

Plugin.register_plugin(Plugin(__name__, __version__, __name__, logging.getLogger(__name__)))
