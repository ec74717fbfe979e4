"""The engine protocol's client. It never imports torch."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from typing import Protocol

import aiohttp
from yarl import URL

from kame_engine import protocol
from kame_engine.errors import CallError, KameError
from kame_engine.frames import Samples
from kame_engine.protocol import Capabilities, End, Error, Frame, Hint, HintUsed, Message, Open, Ready, Sampling, Status

CONNECT_SECONDS = 5
HEARTBEAT_SECONDS = 20


class OpenCall(ABC):
    """A call that holds a slot. One task sends while another reads `replies`, which raises if the engine is lost."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.sent = 0
        self.answered = 0
        self._progressed = asyncio.Event()

    async def wait_for_room(self, window: int = protocol.WINDOW) -> None:
        """Return once fewer than `window` frames are unanswered."""
        while self.sent - self.answered >= window:
            self._progressed.clear()
            await self._progressed.wait()

    async def replies(self) -> AsyncIterator[Frame | HintUsed | End]:
        """A frame for each one sent, reports on hints, and after `end` an `End`."""
        while True:
            message = await self._next_message()
            if isinstance(message, Frame):
                self.answered += 1
                self._progressed.set()
            if isinstance(message, Frame | HintUsed | End):
                yield message
            if isinstance(message, End):
                return

    @abstractmethod
    async def send(self, audio: Samples) -> None: ...

    @abstractmethod
    async def hint(self, hint: Hint) -> None: ...

    @abstractmethod
    async def end(self) -> None: ...

    @abstractmethod
    async def _next_message(self) -> Message: ...


class SlotSource(Protocol):
    """Where a call gets its slot: one engine, or a pool of them."""

    def open(self, sampling: Sampling | None = None, live: bool = True) -> AbstractAsyncContextManager[OpenCall]: ...


class RemoteCall(OpenCall):
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, capabilities: Capabilities) -> None:
        super().__init__(capabilities)
        self._socket = socket

    async def send(self, audio: Samples) -> None:
        await self.wait_for_room()
        self.sent += 1
        await _send(self._socket, Frame(self.sent - 1, audio))

    async def hint(self, hint: Hint) -> None:
        await _send(self._socket, hint)

    async def end(self) -> None:
        await _send(self._socket, End())

    async def _next_message(self) -> Message:
        return await _receive(self._socket)


class EngineClient:
    """An engine's address. It holds no connection, so it can be pickled and used on any loop."""

    def __init__(self, url: str, token: str | None = None) -> None:
        try:
            self._base = URL(url)
        except ValueError:
            self._base = URL()
        if self._base.scheme not in ("ws", "wss", "http", "https") or not self._base.host:
            raise KameError(f"{url!r} is not an engine's address. Give one like ws://127.0.0.1:8999.")
        self.url = url
        self.token = token
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    async def status(self) -> Status:
        async with aiohttp.ClientSession(headers=self._headers, raise_for_status=True) as session, self._reaching():
            response = await session.get(self._route(protocol.STATUS_PATH))
            return protocol.from_json(Status, await response.json())

    @asynccontextmanager
    async def open(self, sampling: Sampling | None = None, live: bool = True) -> AsyncIterator[RemoteCall]:
        """Take a slot for the length of the block, or raise `CallError`, whose code may be `full`."""
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(aiohttp.ClientSession(headers=self._headers))
            async with self._reaching():
                socket = await session.ws_connect(
                    self._route(protocol.CALL_PATH),
                    heartbeat=HEARTBEAT_SECONDS,
                    max_msg_size=protocol.MAX_MESSAGE_BYTES,
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                )
                stack.push_async_callback(socket.close)
                await _send(socket, Open(sampling or Sampling(), live))
                ready = await _receive(socket)
            if not isinstance(ready, Ready):
                raise CallError("bad_request", f"{self.url} does not speak the engine protocol. Check --engine.")
            yield RemoteCall(socket, ready.capabilities)

    def _route(self, path: str) -> URL:
        return self._base / path.lstrip("/")

    @asynccontextmanager
    async def _reaching(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                yield
        except aiohttp.ClientResponseError as error:
            if error.status == 401:
                raise CallError(
                    "unauthorized", f"The engine at {self.url} refused the token. Set KAME_ENGINE_TOKEN to its own."
                ) from None
            raise CallError(
                "unreachable", f"{self.url} is not a KAME engine (HTTP {error.status}). Check --engine."
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise CallError(
                "unreachable", f"Can't reach an engine at {self.url}. Start one with `kame engine`, or check --engine."
            ) from error


async def _send(socket: aiohttp.ClientWebSocketResponse, message: Message) -> None:
    data = protocol.encode(message)
    # The reader reports a closed connection, after any reason that the engine sent.
    with suppress(ConnectionError):
        await (socket.send_str(data) if isinstance(data, str) else socket.send_bytes(data))


async def _receive(socket: aiohttp.ClientWebSocketResponse) -> Message:
    received = await socket.receive()
    if received.type not in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
        raise CallError("lost", "The connection to the engine was lost. Check that it is running.")
    message = protocol.decode(received.data)
    if isinstance(message, Error):
        raise CallError(message.code, message.message)
    return message
