"""Each verdict on a model can pass and can fail."""

import asyncio
import time

import pytest

from kame_agent.audio.reader import measure
from kame_agent.conversation.oracle_config import Provider
from kame_agent.doctor import model_check, providers
from kame_agent.doctor.script import HINT, QUESTION
from kame_agent.files.plan import Job
from kame_agent.settings import Settings
from kame_agent.speakers.echo import EchoSpeaker
from kame_engine.client import EngineClient
from kame_engine.protocol import Capabilities, Sampling
from kame_engine.speaker import Reply
from tests.support import REFERENCE, miniature, models
from tests.support.agent_session import serve
from tests.support.engine import load
from tests.support.openai_server import OpenAIServer
from tests.support.processes import only_error, run_kame

DUPLEX = Capabilities("test", "duplex", oracle=True)


async def response_of(speaker, folder):
    async with serve(speaker) as url:
        return await model_check.record_response(
            EngineClient(url), Sampling(seed=1), Job(QUESTION, folder / "out.wav", None)
        )


async def test_relay_follows_the_hint_and_fails_where_other_words_are_heard(tmp_path):
    async with OpenAIServer.start(None) as server:
        server.transcribe = lambda: "Thank you for watching."
        flags = ("--model", REFERENCE / "relay" / "model", "--device", "cpu", "--llm", "none", "--port", 0)
        done = await asyncio.to_thread(run_kame, "doctor", *flags, "--stt-base-url", server.url, cwd=tmp_path)
    assert "Speech" in only_error(done)
    assert "FAIL  Speech      Its sound is not its words" in done.stdout
    assert f'ok    Hint        It followed the hint: "{HINT}"' in done.stdout
    assert "Real time" in done.stdout
    assert measure(tmp_path / "kame-doctor.wav") > 15


async def test_random_weights_neither_speak_nor_follow_the_hint(tmp_path):
    models.prepare()
    response = await response_of(load("random:tiny"), tmp_path)
    assert response.text
    assert model_check.judge_hint(response).status == "FAIL"
    heard = await providers.transcribe(Settings(), Provider("local"), response.audio)
    assert [model_check.judge_speech(response, each).status for each in (heard, None)] == ["FAIL", "warn"]


async def test_speech_passes_only_if_it_is_what_the_model_wrote():
    models.prepare()
    heard = await providers.transcribe(Settings(), Provider("local"), QUESTION)
    texts = ["What is the name of the new bakery on Market Street?", "I like trains and also the sea.", ""]
    verdicts = [
        model_check.judge_speech(model_check.Response(DUPLEX, QUESTION, text, []), heard).status for text in texts
    ]
    assert verdicts == ["ok", "FAIL", "FAIL"]


async def test_a_speaker_that_is_silent_and_often_late_fails_both(tmp_path):
    class Sluggard(EchoSpeaker):
        steps = 0

        def step(self, batch):
            self.steps += 1
            time.sleep(0.1 * (self.steps % 12 == 0))
            return [Reply(None if reply.audio is None else 0 * reply.audio) for reply in super().step(batch)]

    response = await response_of(Sluggard(1), tmp_path)
    assert model_check.judge_speech(response, "").text.startswith("It stayed silent.")
    assert model_check.judge_pace(response.frame_seconds).status == "FAIL"
    assert model_check.judge_hint(response).status == "warn"


@pytest.mark.parametrize(("seconds", "status"), [([0.07] * 99 + [0.2], "ok"), ([0.07] * 99 + [5], "FAIL")])
def test_one_late_frame_is_forgiven_unless_it_is_never_made_up(seconds, status):
    assert model_check.judge_pace(seconds).status == status


async def test_the_trained_miniature_speaks_and_follows_the_hint(tmp_path):
    models.prepare()
    miniature.prepare()
    response = await response_of(load(miniature.MODEL, quantize="int8"), tmp_path)
    heard = await providers.transcribe(Settings(), Provider("local"), response.audio)
    findings = model_check.judge_speech(response, heard), model_check.judge_hint(response)
    assert [each.status for each in findings] == ["ok", "ok"], findings
