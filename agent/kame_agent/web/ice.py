"""The ICE servers setting."""

from urllib.parse import unquote

from aiortc import RTCIceServer
from aiortc.rtcicetransport import parse_stun_turn_uri

from kame_engine.errors import KameError


def parse_ice_server(text: str) -> RTCIceServer:
    """A STUN or TURN address, in which TURN's credentials come before the host."""
    scheme, _, rest = text.partition(":")
    credentials, _, place = rest.removeprefix("//").rpartition("@")
    user, _, password = credentials.partition(":")
    url = f"{scheme}:{place}"
    try:
        parse_stun_turn_uri(url)
        usable = bool(user and password) == scheme.startswith("turn")
    except ValueError:
        usable = False
    if not usable:
        raise KameError(f"--ice-server can't be {url!r}. Give stun:host:port or turn:user:password@host:port.")
    return RTCIceServer(url, unquote(user) or None, unquote(password) or None)
