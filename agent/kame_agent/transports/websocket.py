"""A caller's WebSocket, which notices when its other end stops reading."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType, web

from kame_engine.errors import CallError

MAX_MESSAGE_BYTES = 256 * 1024
STALL_SECONDS = 10.0


class CallerSocket:
    def __init__(self, request: web.Request, protocols: Sequence[str]) -> None:
        self._request = request
        self.response = web.WebSocketResponse(
            protocols=protocols, max_msg_size=MAX_MESSAGE_BYTES, compress=False, autoping=False, timeout=1
        )
        upgrade = self.response.can_prepare(request)
        if not upgrade.ok:
            raise CallError("bad_request", "This route is a WebSocket. A proxy must pass the Upgrade header on.")
        self.protocol = upgrade.protocol

    async def accept(self) -> None:
        await self.response.prepare(self._request)

    async def messages(self) -> AsyncIterator[str | bytes]:
        """Until the caller hangs up.

        Buffers can hide minutes of unread Opus, so only a pong shows that the caller reads. It queues behind whatever
        they sent ahead, so only time spent with nothing to read counts against them.
        """
        waited, pinged = 0.0, False
        while waited < STALL_SECONDS:
            if not pinged and waited >= STALL_SECONDS / 5:
                pinged = True
                await self._write(self.response.ping())
            started = time.monotonic()
            try:
                message = await self.response.receive(STALL_SECONDS / 5)
            except TimeoutError:
                continue
            finally:
                waited += time.monotonic() - started
            if message.type is WSMsgType.PONG:
                waited, pinged = 0.0, False
            elif message.type is WSMsgType.PING:
                await self._write(self.response.pong(message.data))
            elif message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                yield message.data
            elif getattr(message.data, "code", None) == WSCloseCode.MESSAGE_TOO_BIG:
                raise CallError("too_large", f"A message must be under {MAX_MESSAGE_BYTES} bytes. Send less at once.")
            else:
                return
        raise self._drop()

    async def send(self, message: str | bytes) -> None:
        """Raises `ConnectionError` once the caller has gone."""
        await self._write(
            self.response.send_str(message) if isinstance(message, str) else self.response.send_bytes(message)
        )

    async def close(self, reason: CallError | None = None) -> None:
        code = WSCloseCode.OK if reason is None else _CLOSE_CODES.get(reason.code, WSCloseCode.INTERNAL_ERROR)
        with suppress(ConnectionError, CallError):
            await self._write(self.response.close(code=code, message=reason.code.encode() if reason else b""))

    async def _write(self, writing: Awaitable[object]) -> None:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                await writing
        except TimeoutError:
            raise self._drop() from None

    def _drop(self) -> CallError:
        if self._request.transport:
            self._request.transport.abort()
        return CallError("slow_client", f"The caller read nothing for {STALL_SECONDS:g} s.")


_CLOSE_CODES = {
    "bad_audio": WSCloseCode.INVALID_TEXT,
    "bad_request": WSCloseCode.POLICY_VIOLATION,
    "too_large": WSCloseCode.MESSAGE_TOO_BIG,
    "time_limit": WSCloseCode.OK,
    "stopped": WSCloseCode.GOING_AWAY,
    "full": WSCloseCode.TRY_AGAIN_LATER,
    "loading": WSCloseCode.TRY_AGAIN_LATER,
    "too_many_calls": WSCloseCode.TRY_AGAIN_LATER,
}
