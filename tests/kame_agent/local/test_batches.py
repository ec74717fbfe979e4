"""The real models give each member of a batch what it would get alone."""

from functools import cache

import numpy as np
import pytest

from kame_agent.conversation.words import words_of
from kame_agent.local.batched_chat import BatchedChat
from kame_agent.local.catalog import SMALL_LLM
from kame_agent.local.chat import _has_said_enough
from kame_agent.local.scheduler import Job
from kame_agent.local.store import converted_folder
from kame_agent.local.whisper import RATE, Whisper
from kame_engine.frames import SAMPLE_RATE
from tests.support import SPEECH, models
from tests.support.audio import read_audio
from tests.support.hearing import resampled

PLACEMENT = {"compute_type": "int8", "intra_threads": 1}


@pytest.fixture(autouse=True)
def prepared():
    models.prepare()


@cache
def chat_model():
    """Kept for good: if CTranslate2's own thread dropped the last reference to it, that thread would join itself."""
    return BatchedChat(converted_folder(SMALL_LLM, "llm"), **PLACEMENT)


def test_each_clip_of_a_batch_gets_its_own_words_and_an_abandoned_one_none():
    whisper = Whisper(models.recogniser_folder(), "en", **PLACEMENT)
    clips = [Job(resampled(read_audio(SPEECH / f"0{number}.wav"), SAMPLE_RATE, RATE)) for number in (1, 3, 4)]
    assert whisper.can_batch(clips[:2], clips[2])
    clips[1].abandoned.set()
    first, second, third = (each["text"] for each in whisper.run(clips, lambda: None))
    assert "capital of France" in first and second == "" and "solar system" in third


@pytest.mark.parametrize(("said", "heard"), [("Two", {("2",), ("two",)}), ("No, no, no.", {("no", "no", "no")})])
def test_a_word_on_a_phone_line_is_written_as_often_as_it_was_said(said, heard):
    narrow = resampled(resampled(models.spoken(said), SAMPLE_RATE, 8_000), 8_000, RATE)
    whisper = Whisper(models.recogniser_folder(), "en", **PLACEMENT)
    (result,) = whisper.run([Job(np.pad(narrow, (4_800, 1_600)))], lambda: None)
    assert words_of(result["text"]) in heard


def test_prompts_of_different_lengths_get_their_own_answers_and_other_histories_do_not_join():
    model, pieces = chat_model(), ([], [])

    def job(question, write, system="Answer in a few words."):
        return Job(
            model.prepare([{"role": "system", "content": system}, {"role": "user", "content": question}], [], write)
        )

    japan = job("What is the capital of Japan?", pieces[0].append)
    italy = job("Could you tell me the name of the capital of Italy?", pieces[1].append)
    assert model.can_batch([japan], italy) and not model.can_batch([japan], job("Why?", print, "Be brief."))
    model.run([japan, italy], lambda: None)
    first, second = map("".join, pieces)
    assert "Tokyo" in first and "Rome" in second and "assistant" not in second and "?" not in second


def test_a_list_ends_once_its_lines_begin_alike():
    first = "I can:\n\n- Translate text from French"
    assert not _has_said_enough(first, "\n") and not _has_said_enough(f"{first}\n- Tell you the time", "\n")
    assert _has_said_enough(f"{first}\n- Translate text from German", "\n")


@pytest.mark.parametrize(("looped", "text", "decodings"), [("Monday.", "Monday.", [10]), ("nine", "", [10, 30])])
def test_a_loop_is_heard_again_only_if_it_matters_how_often_its_word_was_said(looped, text, decodings, monkeypatch):
    def looping(clips, context, *rest):
        contexts.extend([context] * len(clips))
        return dict.fromkeys(clips, whisper._tokenizer.encode(f" {looped}" * 30, add_special_tokens=False).ids)

    whisper, contexts = Whisper(models.recogniser_folder(), "en", **PLACEMENT), []
    monkeypatch.setattr(whisper, "_decode", looping)
    assert whisper.run([Job(np.zeros(RATE, np.float32))], lambda: None) == [{"text": text}] and contexts == decodings
