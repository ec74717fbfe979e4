"""Settings of every process that listens."""

from typing import Annotated, Literal

from pydantic import Field

from kame_agent.settings.base import Flag, Group


class ServerSettings(Group):
    """Server"""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int | None = Field(None, ge=0, le=65535)
    """The port to listen on. Default: 8998 for serve, 8999 for engine, a free one for agent."""
    engine_token: Annotated[str | None, Flag()] = Field(None, repr=False)
    """The secret between agents and engines; an engine needs one off loopback."""
    drain_seconds: float = Field(600, ge=0, allow_inf_nan=False)
    """How long calls may go on after SIGTERM."""
    log_format: Literal["text", "json"] = "text"
    """json writes one object a line."""
