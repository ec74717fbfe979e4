"""A spoken question in a real room, through the real recogniser and LLM."""

import pytest

from kame_agent.levels import is_quiet
from tests.support import REFERENCE, SPEECH, models
from tests.support.audio import read_audio
from tests.support.livekit import Caller, start_agent
from tests.support.processes import start_engine, until


@pytest.fixture(scope="module", autouse=True)
def _models(network):
    with network.outside():
        models.prepare()


@pytest.mark.parametrize("model", ["cpu", REFERENCE / "relay" / "model"], ids=["cpu", "relay"])
async def test_a_question_comes_back_as_the_llms_answer(livekit, model):
    with (
        start_engine("--model", model, "--max-calls", 2) as engine,
        start_agent(livekit, engine.url, "--drafts", "show", "--provider-timeout", 120),
    ):
        async with Caller.join(livekit) as caller:
            await caller.answered()
            await caller.say(read_audio(SPEECH / "01.wav"))
            await until(lambda: "Paris" in caller.said(), timeout=120)
            await until(lambda: not is_quiet(caller.audio))
    assert "capital of France" in caller.said("user")
    assert any(event["type"] == "draft" and "Paris" in event["text"] for event in caller.messages("kame.oracle"))
