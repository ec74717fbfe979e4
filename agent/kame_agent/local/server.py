"""The child that holds the local models, and serves them to its host's calls on loopback."""

import asyncio
import base64
import ctypes
import json
import logging
import os
import platform
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from aiohttp import WSMsgType, web

from kame_agent.children import Announce, run_as_child
from kame_agent.levels import from_pcm16, to_pcm16
from kame_agent.local.chat import ChatModel
from kame_agent.local.cores import Cores
from kame_agent.local.load import LOAD_PATH, Queueing
from kame_agent.local.voice import Voice
from kame_agent.local.whisper import MAX_SECONDS, RATE, Whisper
from kame_engine.errors import KameError
from kame_engine.serving.network import listening, same_secret

# By name, because a child runs this module as __main__.
log = logging.getLogger("kame_agent.local.server")

ANSWERS_AT_ONCE = 3
MAX_REQUESTS = 64
REMEMBERED_PHRASES = 8
M_ARENA_MAX = -8

_Result = TypeVar("_Result")


class LocalModels:
    """A WebSocket is one request, and closing it abandons the work. Answers are JSON, the last with `done`."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._token = request["token"]
        self._requests = 0
        self._clips, self._chats = Queueing(1), Queueing(ANSWERS_AT_ONCE)
        self._recognising = ThreadPoolExecutor(1)
        # A job that held the cores while it waited for one of the generator's workers would deadlock.
        self._answering = ThreadPoolExecutor(ANSWERS_AT_ONCE)
        if request["cublas"]:
            ctypes.CDLL(request["cublas"])
        cpu = Cores(shared=False)

        def place(model: dict[str, Any]) -> dict[str, Any]:
            if model["gpu"] is None:
                return {"cores": cpu, "compute_type": "int8", "intra_threads": request["threads"]}
            return {"cores": Cores(shared=True), "compute_type": "int8", "device": "cuda", "device_index": model["gpu"]}

        if stt := request["stt"]:
            self._whisper = Whisper(Path(stt["folder"]), request["language"], **place(stt))
            self._whisper.transcribe(np.zeros(RATE, np.float32), threading.Event())
        if llm := request["llm"]:
            self._chat = ChatModel(Path(llm["folder"]), inter_threads=ANSWERS_AT_ONCE, **place(llm))
            opening = [{"role": "system", "content": "Answer in one word."}, {"role": "user", "content": "1 + 1?"}]
            enough = threading.Event()
            self._chat.answer(opening, [], lambda text: enough.set(), enough)
        if voice := request["voice"]:
            self._speaking = ThreadPoolExecutor(1)
            # Every call opens with the same notice.
            self._speak = lru_cache(REMEMBERED_PHRASES)(Voice(voice, request["language"], lambda progress: None).speak)

    async def load(self, request: web.Request) -> web.Response:
        self._authorise(request)
        return web.json_response(max(self._clips.load(), self._chats.load()))

    async def handle(self, request: web.Request) -> web.WebSocketResponse:
        self._authorise(request)
        if self._requests >= MAX_REQUESTS:
            raise web.HTTPTooManyRequests
        socket = web.WebSocketResponse(compress=False, timeout=1)
        await socket.prepare(request)
        self._requests += 1
        abandoned = threading.Event()
        try:
            message = await socket.receive()
            if message.type in (WSMsgType.BINARY, WSMsgType.TEXT):
                answering = asyncio.create_task(self._answer(socket, message.data, abandoned))
                with (self._clips if message.type is WSMsgType.BINARY else self._chats).request():
                    await socket.receive()
                abandoned.set()
                await answering
        finally:
            self._requests -= 1
        return socket

    def _authorise(self, request: web.Request) -> None:
        if not same_secret(request.headers.get("Authorization", ""), f"Bearer {self._token}"):
            raise web.HTTPUnauthorized

    async def _answer(self, socket: web.WebSocketResponse, data: str | bytes, abandoned: threading.Event) -> None:
        with suppress(ConnectionError):
            try:
                if isinstance(data, bytes):
                    audio = from_pcm16(np.frombuffer(data, "<i2")[: MAX_SECONDS * RATE])
                    result = {"text": await _on(self._recognising, lambda: self._whisper.transcribe(audio, abandoned))}
                elif "speak" in (request := json.loads(data)):
                    speech = await _on(self._speaking, lambda: self._speak(request["speak"]))
                    result = {"audio": base64.b64encode(to_pcm16(speech).tobytes()).decode()}
                else:
                    result = await self._converse(socket, request, abandoned)
            except ConnectionError:
                raise
            except Exception as error:
                log.exception("A local model failed")
                result = {"error": str(error)}
            await socket.send_json({**result, "done": True})

    async def _converse(
        self, socket: web.WebSocketResponse, request: dict[str, Any], abandoned: threading.Event
    ) -> dict[str, Any]:
        messages, tools = request["messages"], request["tools"]
        if request["prime"]:
            await _on(self._answering, lambda: self._chat.prime(messages, tools))
            return {}
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()  # Bounded by the length of an answer.

        def write(text: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, text)

        answer = _on(self._answering, lambda: self._chat.answer(messages, tools, write, abandoned))
        answer.add_done_callback(lambda _: pieces.put_nowait(None))
        while (text := await pieces.get()) is not None:
            await socket.send_json({"text": text})
        return await answer


def _on(threads: ThreadPoolExecutor, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
    return asyncio.get_running_loop().run_in_executor(threads, work)


def _be_frugal() -> None:
    """Each of CTranslate2's threads would otherwise keep all the memory that it ever used."""
    os.environ.setdefault("CT2_CPU_ALLOCATOR_CACHE_MB", "16")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def _use_wide_vectors() -> None:
    """CTranslate2 stops at AVX2 unless told. Where AVX-512 doesn't slow the clock, it recognises a sixth faster."""
    with suppress(OSError):
        if "avx512_vbmi2" in Path("/proc/cpuinfo").read_text():
            os.environ.setdefault("CT2_FORCE_CPU_ISA", "AVX512")


async def _serve_parent(request: dict[str, Any], announce: Announce) -> None:
    try:
        models = LocalModels(request)
    except (RuntimeError, ValueError, OSError) as error:
        folders = " and ".join(model["folder"] for model in (request["stt"], request["llm"]) if model)
        raise KameError(
            f"The local models did not load: {error}. On a GPU, try --local-device cpu; otherwise delete {folders}."
        ) from None
    app = web.Application()
    app.router.add_get("/", models.handle)
    app.router.add_get(LOAD_PATH, models.load)
    async with listening(app, "127.0.0.1", request["port"]) as port:
        announce(f"ws://127.0.0.1:{port}")
        try:
            await asyncio.Future()
        finally:
            os._exit(0)  # CTranslate2's threads can abort an orderly exit.


if __name__ == "__main__":
    _be_frugal()
    _use_wide_vectors()
    if hasattr(os, "nice"):
        os.nice(5)  # Audio has deadlines, and a draft that is being spoken is already ahead of its voice.
    run_as_child(_serve_parent)
