"""A call in this process whose caller speaks aloud, to the CPU voice's speaker or the miniature.

The voice detector is real. The recogniser and the LLM are scripted, so that a test chooses the exact words.
"""

from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import cache

from kame_agent.conversation.oracle_config import OracleConfig, Provider
from kame_agent.speakers.cascade import CascadeSpeaker
from kame_engine.frames import SAMPLE_RATE, silence
from kame_engine.protocol import Sampling
from tests.support import SPEECH, miniature, models
from tests.support.audio import read_audio, tone
from tests.support.conversation import converse
from tests.support.openai_server import OpenAIServer

EXACT_HERTZ = 1000


@cache
def trained(voiced):
    from tests.support.engine import load

    if not voiced:
        return load(miniature.MODEL)
    miniature.prepare()
    return load(miniature.MODEL, quantize="int8")


def codec(kind, voiced):
    if kind != "duplex" or voiced:
        return nullcontext()
    from tests.support.mimi import with_toy_codec

    return with_toy_codec()


def speaker(kind, voiced=False):
    """It hums, which is far quicker, unless it is `voiced`."""
    if kind == "duplex":
        return trained(voiced)
    return CascadeSpeaker(models.voice().speak if voiced else lambda text: tone(300, 0.06 * len(text)), live=not voiced)


async def exact_voice(text):
    return tone(EXACT_HERTZ, 0.06 * len(text))


@asynccontextmanager
async def spoken_call(kind, script, tools=(), patience=60, voiced=False, **options):
    """Yields a line with `speak(text, seconds)`, and the LLM's `requests`."""
    async with AsyncExitStack() as stack:
        stack.enter_context(codec(kind, voiced))
        server = await stack.enter_async_context(OpenAIServer.start(script))
        stt, llm = (Provider("openai", name, server.url) for name in ("whisper-1", "test-model"))
        oracle = OracleConfig(stt, llm, tools, timeout=60, patience=patience)
        async with converse(oracle, speaker(kind, voiced), pace=0.02, sampling=Sampling(0, 0), **options) as line:

            async def speak(text, seconds=0.6, then_silent=0):
                server.transcribe = text if callable(text) else lambda: text
                audio = read_audio(SPEECH / "01.wav")
                speech = audio[(abs(audio) > 0.05).argmax() :][: round(seconds * SAMPLE_RATE)]
                await line.say(speech, silence(round(then_silent * SAMPLE_RATE)))

            line.speak, line.requests = speak, server.requests
            yield line
