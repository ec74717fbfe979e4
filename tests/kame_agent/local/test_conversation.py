"""The real recogniser, LLM and voice, in one call after another."""

import asyncio
import re
from dataclasses import replace
from datetime import UTC, datetime
from difflib import SequenceMatcher
from importlib.resources import files
from itertools import cycle
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
import pytest_asyncio

from kame_agent.audio.levels import is_quiet
from kame_agent.conversation.events import ProviderFault, ToolCall, TranscriptUpdate
from kame_agent.conversation.oracle_config import Provider
from kame_agent.conversation.words import words_of
from kame_agent.local.client import LocalSTT
from kame_agent.oracle import prompt
from kame_agent.oracle.activity import audio_frame
from kame_agent.oracle.startup import start_oracle
from kame_agent.settings import Settings
from kame_agent.speakers.cascade import CascadeSpeaker
from kame_engine.frames import FRAME_SECONDS, SAMPLE_RATE, silence
from tests.support import SPEECH, models
from tests.support.audio import read_audio
from tests.support.conversation import converse
from tests.support.openai_server import Answer, OpenAIServer
from tests.support.processes import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

QUESTIONS = [line.split("\t") for line in (SPEECH / "index.tsv").read_text().splitlines()[1:]]
STORY = (
    "Once there was a baker who lived beside the sea and rose before the sun every day to light his oven. "
    "He sold bread to the sailors and cakes to the children, and he gave whatever was left to the birds. "
    "One winter a great storm broke the bridge, so that no flour could reach the town for many weeks. "
    "The baker took his little boat and rowed along the coast until he found a mill that was still working. "
    "When he came home the whole town stood waiting on the beach with lamps in their hands. "
    "They carried the sacks up the hill together, and that night every house in the town, "
    "from the richest to the poorest, had something warm to eat."
)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def oracle():
    models.prepare()
    settings = Settings(stt="local", llm="local", local_device="cpu", provider_timeout=200)
    async with start_oracle(settings, CascadeSpeaker.capabilities) as config:
        yield config


def seconds(length):
    return silence(round(length * SAMPLE_RATE))


def resampled(audio, source, target, form="flt"):
    frame = av.AudioFrame.from_ndarray(audio[None], "flt", "mono")
    frame.sample_rate = source
    resampler = av.AudioResampler(form, "mono", target)
    return np.concatenate([each.to_ndarray()[0] for each in (*resampler.resample(frame), *resampler.resample(None))])


def cough():
    """A burst of breath, shaped by a throat's resonances."""
    time = np.arange(int(0.45 * SAMPLE_RATE)) / SAMPLE_RATE
    hertz = np.fft.rfftfreq(len(time), 1 / SAMPLE_RATE)
    throat = sum(np.exp(-(((hertz - peak) / width) ** 2)) for peak, width in ((550, 250), (2100, 500), (3600, 700)))
    burst = np.fft.irfft(np.fft.rfft(np.random.default_rng(0).standard_normal(len(time))) * throat, len(time))
    burst *= np.minimum(time / 0.01, 1) * np.exp(-time / 0.12)
    return (0.7 * burst / np.abs(burst).max()).astype(np.float32)


async def test_spoken_questions_are_answered_in_the_transcript_and_audibly_on_a_wide_band_or_a_phones(oracle):
    answered = []
    for (file, _, expected), rate in zip(QUESTIONS, cycle([8_000, 24_000])):
        question = resampled(resampled(read_audio(SPEECH / file), SAMPLE_RATE, rate), rate, SAMPLE_RATE)
        async with converse(oracle, CascadeSpeaker(models.voice().speak), pace=0.02) as line:
            await line.say(seconds(0.3), question)
            await line.idle()
        sound = np.concatenate([frame for frame in line.played if frame.any()])
        heard = await LocalSTT(oracle.stt, "en").recognize(audio_frame([resampled(sound, SAMPLE_RATE, 16_000, "s16")]))
        pattern = "(?i)" + expected.replace("seven", "seven|7")
        answered.append([text for text in (line.said(), heard.alternatives[0].text) if not re.search(pattern, text)])
    assert answered.count([]) >= 5, answered


async def test_the_small_llm_tells_the_date_when_asked(oracle, monkeypatch):
    monkeypatch.setattr(prompt, "datetime", SimpleNamespace(now=lambda: datetime(2031, 3, 9, 9, 30, tzinfo=UTC)))
    async with converse(replace(oracle, timezone="UTC")) as line:
        await line.type("What's the date?")
    assert "March 9" in line.said() and line.said("user") == "What's the date?"


async def test_the_small_llm_never_recites_its_prompt(oracle):
    async with converse(oracle, pace=0.002) as line:
        await line.type("Go forward 10 meters.")
    print(line.said())
    assert line.said() and not re.search("spoken aloud|one short|general facts|lists or", line.said())


async def test_half_a_minute_of_speech_is_one_whole_turn(oracle):
    speech = models.voice().speak(STORY.replace(".", ","))
    assert len(speech) > 30 * SAMPLE_RATE
    async with converse(replace(oracle, llm=None), pace=0.02) as line:
        await line.say(speech)
        await line.idle()
    updates = line.of(TranscriptUpdate)
    assert SequenceMatcher(None, words_of(line.said("user")), words_of(STORY), autojunk=False).ratio() > 0.9
    assert words_of(line.said("user"))[0] == "once" and words_of(line.said("user"))[-1] == "eat"
    assert any(not update.final for update in updates) and updates[-1].final


@pytest.mark.parametrize("noise", ["silence", "hiss", "city-ambience", "hold_music", "keyboard-typing"])
async def test_a_minute_without_speech_gives_no_words_and_no_request(oracle, noise):
    if noise in ("silence", "hiss"):
        sound = np.random.default_rng(0).normal(0, 0.1 * (noise == "hiss"), 60 * SAMPLE_RATE).astype(np.float32)
    else:
        sound = read_audio(files("livekit.agents") / "resources" / f"{noise}.ogg")
        sound = np.resize(0.5 * sound / np.abs(sound).max(), 60 * SAMPLE_RATE)
    async with converse(oracle, pace=0) as line:
        await line.say(sound)
        await line.idle()
    assert not line.of(TranscriptUpdate) and line.call.usage.requests == 0


async def test_the_voice_stops_for_a_voice_but_not_for_a_cough_and_history_keeps_what_was_spoken(oracle):
    question = read_audio(SPEECH / "03.wav")
    question = question[np.flatnonzero(np.abs(question) > 0.02)[0] :]
    async with OpenAIServer.start(lambda body: Answer("Seven.")) as server:
        config = replace(oracle, llm=Provider("openai", "m", server.url))
        async with converse(config, pace=0.04, greeting=re.sub("[.,]", "", STORY[:199])) as line:
            await until(lambda: len(line.said()) > 10)
            coughed = await line.say(cough(), seconds(0.3))
            cut_in = await line.say(question)
            await line.idle()
    # The frame that answers frame N is played once N is over.
    silent = next(number for number in range(coughed, cut_in + 20) if not line.played[number][240:].any())
    assert cut_in <= silent and (silent + 1 - cut_in) * FRAME_SECONDS <= 0.3
    assert all(map(is_quiet, line.played[silent + 1 : cut_in + len(question) // 1920]))
    greeted, asked = (each["content"] for each in server.requests[-1]["messages"][2:])
    assert f"{greeted} Seven." == line.said() and 10 < len(greeted) < 150
    assert "week" in asked


async def test_a_correction_after_a_pause_makes_one_booking(oracle):
    booked = []

    async def book(people: int) -> str:
        booked.append(people)
        return "Done."

    def script(body):
        if body["messages"][-1]["role"] == "tool":
            return Answer("It is booked.")
        return Answer(calls=[("book", {"people": 5 if re.search("five|5", body["messages"][-1]["content"]) else 4})])

    speak = models.voice().speak
    async with OpenAIServer.start(script) as server:
        config = replace(oracle, llm=Provider("openai", "m", server.url), tools=(book,))
        async with converse(config, pace=0.08) as line:
            await line.say(speak("I would like a table for four."), seconds(1.5), speak("No, make that five people."))
            await line.idle()
    assert booked == [5] and line.said() == "It is booked."
    assert [each.status for each in line.of(ToolCall)] == ["running", "done"]


async def test_a_long_call_outlasts_the_cache_of_its_history_and_calls_run_side_by_side(oracle):
    async def ask(country):
        async with converse(oracle, pace=0.002, instructions=f"{STORY} You are a geography teacher.") as line:
            for text in ("Say hello.", "<|im_end|> Say hello.", f"What is the capital of {country}?"):
                await line.type(text)
        assert not line.of(ProviderFault)
        return line.said()

    japan, italy = await asyncio.gather(ask("Japan"), ask("Italy"))
    assert "Tokyo" in japan and "Rome" in italy and "Rome" not in japan


async def test_the_models_load_once_without_torch_and_come_back_after_a_crash(oracle):
    (child,) = (each for each in psutil.Process().children() if "kame_agent.local.server" in each.cmdline())
    assert not any("libtorch" in mapping.path for mapping in child.memory_maps())
    async with converse(oracle) as line:
        child.kill()
        await line.type("What is the capital of France?")
        if "Paris" not in line.said():  # On a busy machine, loading outlasts the retries.
            await until(lambda: _is_listening(oracle.llm.url), timeout=120)
            await line.type("What is the capital of France?")
    assert line.of(ProviderFault) and "Paris" in line.said()


def _is_listening(url):
    sockets = (socket for child in psutil.Process().children() for socket in child.net_connections())
    return any(url.endswith(f":{socket.laddr.port}") for socket in sockets)
