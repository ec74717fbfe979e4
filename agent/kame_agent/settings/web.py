"""Settings of the page and its routes."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import NoDecode

from kame_agent.settings.base import Flag, Group

SERVE_PORT = 8998


def split_values(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


Several = Annotated[list[str], NoDecode, BeforeValidator(split_values)]
"""A flag that can be repeated, whose variable lists the values with commas."""


class WebSettings(Group):
    """Web"""

    livekit: bool = False
    """Start a livekit-server on this machine, with generated keys, and answer calls in its rooms."""
    static: str | None = None
    """A folder to serve in place of the page, or none."""
    ssl: str | None = None
    """Serve HTTPS: a folder that holds cert.pem and key.pem, or auto to make a certificate."""
    public_url: str | None = None
    """The address at which a proxy offers this server."""
    gradio_tunnel: bool = False
    """Offer this server at a public address, through Gradio's tunnel."""
    gradio_tunnel_token: str | None = Field(None, repr=False)
    """A secret that keeps the tunnel's address the same from run to run."""
    api_key: Annotated[str | None, Flag()] = Field(None, repr=False)
    """What callers must present. One is generated if the server can be reached from other machines."""
    allowed_origins: Annotated[Several, Flag("--allow-origin")] = Field(default_factory=list)
    """Another site whose pages may call this server, like https://app.example.com. Can be repeated."""
    ice_servers: Annotated[Several, Flag("--ice-server")] = Field(default_factory=list, repr=False)
    """For direct WebRTC across NAT: stun:host:port or turn:user:password@host:port. Can be repeated."""
    caller_options: Literal["all", "sampling", "none"] | None = None
    """What a caller may choose; all adds instructions. Default: all for this machine alone, else sampling."""
    max_calls_per_client: int | None = Field(None, ge=1)
    """Calls at once from one address. Default: no limit for this machine alone, else 4."""
