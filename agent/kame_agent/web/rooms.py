"""`POST /api/token`, in the form of LiveKit's token endpoints."""

import asyncio
import json
import math
import time
from contextlib import ExitStack, suppress
from typing import Any

import aiohttp
from aiohttp import web
from livekit import api

from kame_agent.livekit_access import LiveKitAccess
from kame_agent.settings import Settings
from kame_agent.web.access import Access
from kame_agent.web.choices import read_choices
from kame_agent.web.switchboard import Switchboard
from kame_agent.web.tokens import TOKEN_SECONDS, Invitation
from kame_engine.errors import CallError
from kame_engine.protocol import require

POLL_SECONDS = 2.0
MAX_NAME_CHARS = 128
_FAULTS = (api.TwirpError, aiohttp.ClientError, OSError)


class TokenRoute:
    def __init__(self, settings: Settings, access: Access, switchboard: Switchboard) -> None:
        self._settings = settings
        self._access = access
        self._switchboard = switchboard
        self._visits: set[asyncio.Task[None]] = set()

    async def issue(self, request: web.Request) -> web.Response:
        """The room, identity, attributes and agent that a client asks for are ignored."""
        self._access.require_key(request)
        if not self._settings.livekit_url:
            raise CallError("not_found", "LiveKit is not set up. Set LIVEKIT_URL, or run `kame serve --livekit`.")
        asked = _json_object(await request.read() or b"{}")
        require(asked is not None, "The body must be a JSON object, or empty.")
        name = (asked or {}).get("participant_name") or ""
        require(isinstance(name, str), "participant_name must be a string.")
        choices = read_choices({**_agent_metadata(asked), **request.query}, self._switchboard.caller_options)
        self._switchboard.require_ready()
        status = await self._switchboard.status()
        if not status.free or status.overloaded:
            raise CallError("full", "The server is full. Try again soon.")

        invitation = Invitation()
        metadata = {"instructions": choices.instructions, "temperature": choices.sampling.get("temperature")}
        chosen = {key: value for key, value in metadata.items() if value is not None}
        token = invitation.token(self._settings, TOKEN_SECONDS, name[:MAX_NAME_CHARS], chosen)
        allowance = ExitStack()
        allowance.enter_context(self._switchboard.allowance(self._access.client(request)))
        visit = asyncio.create_task(self._follow(invitation))
        self._visits.add(visit)
        visit.add_done_callback(self._visits.discard)
        visit.add_done_callback(lambda _: allowance.close())
        return web.json_response({"server_url": self._settings.livekit_url, "participant_token": token}, status=201)

    async def close(self, _: web.Application) -> None:
        for visit in self._visits:
            visit.cancel()
        await asyncio.gather(*self._visits, return_exceptions=True)

    async def _follow(self, invitation: Invitation) -> None:
        """Return once the call is over or the token has lapsed unused."""
        async with LiveKitAccess.from_settings(self._settings).api() as livekit:

            async def lasts(present: bool, seconds: float) -> bool:
                deadline = time.monotonic() + seconds
                while (left := deadline - time.monotonic()) > 0:
                    await asyncio.sleep(min(POLL_SECONDS, left))
                    with suppress(*_FAULTS):
                        if await _is_in_room(livekit, invitation) != present:
                            return False
                return True

            if not await lasts(False, TOKEN_SECONDS):
                await lasts(True, math.inf)


async def _is_in_room(livekit: api.LiveKitAPI, invitation: Invitation) -> bool:
    try:
        answer = await livekit.room.list_participants(api.ListParticipantsRequest(room=invitation.room))
    except api.TwirpError as error:
        if error.status == 404:
            return False
        raise
    return any(participant.identity == invitation.identity for participant in answer.participants)


def _agent_metadata(asked: Any) -> dict[str, str]:
    """What LiveKit's client libraries send as `agentMetadata`."""
    with suppress(LookupError, TypeError):
        metadata = _json_object(asked["room_config"]["agents"][0]["metadata"]) or {}
        return {name: str(value) for name, value in metadata.items() if value is not None}
    return {}


def _json_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
