"""The local models, for tests that use the real ones."""

import asyncio
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from kame_agent.local.catalog import CPU_TIER
from kame_agent.local.store import converted
from kame_agent.local.voice import Voice
from kame_engine.errors import KameError
from tests.support import missing


@cache
def voice(name=None):
    """Without Piper's noise, so that a test hears the same speech on every run."""
    if not importlib.util.find_spec("piper"):
        missing("piper-tts", "`make setup` installs it.")
    try:
        steady = Voice(name, "en", lambda progress: None)
    except KameError as error:
        missing("A voice", str(error))
    steady._piper.config.noise_scale = steady._piper.config.noise_w_scale = 0
    return steady


def prepare():
    """Download and convert the default recogniser, LLM and voice, so that `kame` can then start offline."""
    voice()
    try:
        with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
            for name, kind in ((CPU_TIER.stt, "stt"), (CPU_TIER.llm, "llm")):
                thread.submit(asyncio.run, converted(name, kind, lambda progress: None)).result()
    except KameError as error:
        missing("A local model", str(error))
