"""Builds the recognisers and LLMs that settings name."""

import asyncio
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from livekit.agents import llm, stt
from yarl import URL

from kame_agent.extras import install_line
from kame_agent.local.client import LocalLLM, LocalSTT
from kame_agent.oracle_config import Provider
from kame_engine.errors import KameError

_GOOGLE_REGIONS = {"en": "US", "ja": "JP", "ko": "KR", "pt": "BR"}
_Client = TypeVar("_Client")


def plugin(kind: str) -> ModuleType:
    try:
        if kind == "openai":
            importlib.import_module("openai.resources")  # Or the first request would, and hold up its call's audio.
        return importlib.import_module(f"livekit.plugins.{kind}")
    except ImportError:
        raise KameError(f"The {kind} provider is an extra. Install it: {install_line(kind)}") from None


def build_stt(provider: Provider, language: str) -> stt.STT:
    base = language.partition("-")[0]
    if provider.kind == "local":
        return LocalSTT(provider, base)
    options = _options(provider)
    if provider.kind == "google":  # It needs a region.
        options["languages"] = language if "-" in language else f"{base}-{_GOOGLE_REGIONS.get(base, base.upper())}"
    else:
        options["language"] = base if provider.kind == "openai" else language
    recogniser: stt.STT = plugin(provider.kind).STT(**options)
    return recogniser


def build_llm(provider: Provider) -> llm.LLM:
    if provider.kind == "local":
        return LocalLLM(provider)
    options = _options(provider)
    if provider.url:
        options["_strict_tool_schema"] = False  # Few servers but OpenAI's own take strict schemas.
    model: llm.LLM = plugin(provider.kind).LLM(**options)
    return model


async def without_stalling(build: Callable[..., _Client], provider: Provider, *arguments: str) -> _Client:
    """Each OpenAI client reads the system's certificates, which on the loop would stop every call's audio."""
    if provider.kind != "openai":
        return build(provider, *arguments)
    plugin(provider.kind)  # A plugin must be imported on the main thread.
    return await asyncio.to_thread(build, provider, *arguments)


def destination(provider: Provider) -> str:
    """Who receives what a remote provider is sent."""
    if provider.kind != "openai":
        return provider.kind.title()
    url = provider.url or os.environ.get("OPENAI_BASE_URL")
    return str(URL(url).origin()) if url else "OpenAI"


def _options(provider: Provider) -> dict[str, Any]:
    options = {"model": provider.model} if provider.model else {}
    if provider.url:
        # Without a key of its own the client would send OPENAI_API_KEY, to a server that isn't OpenAI's.
        options.update(base_url=provider.url, api_key=provider.key or "none")
    return options
