"""`GET /api/chat`."""

from contextlib import suppress

from aiohttp import web

from kame_agent.transports.chat import PCM_PROTOCOL, MoshiTransport, PcmTransport
from kame_agent.transports.websocket import CallerSocket
from kame_agent.web.access import Access
from kame_agent.web.choices import read_choices
from kame_agent.web.switchboard import Switchboard
from kame_engine.errors import CallError


class ChatRoute:
    def __init__(self, access: Access, switchboard: Switchboard) -> None:
        self._access = access
        self._switchboard = switchboard

    async def call(self, request: web.Request) -> web.StreamResponse:
        self._access.require_key(request)
        socket = CallerSocket(request, [PCM_PROTOCOL])
        transport = PcmTransport(socket) if socket.protocol else MoshiTransport(socket)
        try:
            choices = read_choices(request.query, self._switchboard.caller_options)
            with self._switchboard.allowance(self._access.client(request)):
                async with self._switchboard.open(choices) as call:
                    await socket.accept()
                    await self._switchboard.converse(call, transport)
        except CallError as reason:
            if not socket.response.prepared:
                if not socket.protocol:
                    raise
                # A browser can't read a refused upgrade's status, so ours is accepted and then told.
                self._switchboard.refusals.labels(reason.code).inc()
                await socket.accept()
            with suppress(ConnectionError, CallError):
                await transport.explain(reason)
            await socket.close(reason)
        else:
            await socket.close()
        return socket.response
