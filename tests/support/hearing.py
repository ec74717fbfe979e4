"""Whisper as the judge of what a caller heard. It shares no decoding with the recogniser that is under test."""

import re
from functools import cache

import av
import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from kame_agent.audio.levels import is_quiet
from kame_agent.local.store import MEL_FILTERS
from kame_agent.local.whisper import MAX_SECONDS, RATE, log_mel
from kame_engine.frames import SAMPLE_RATE
from tests.support import models
from tests.support.priority import usual_priority

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def words_in(audio, rate=SAMPLE_RATE, vocabulary=None):
    """The words in float samples, in lower case and without punctuation. It blocks for a second or two.

    A speaker with a small `vocabulary` is judged as a listener who knows it would: Whisper chooses among those words.
    """
    if not len(speech := _without_long_pauses(audio, rate)):
        return ""
    assert len(speech) <= MAX_SECONDS * rate, "That is more speech than Whisper takes at once."
    whisper, tokenizer, filters = _judge()
    features = log_mel(resampled(speech, rate, RATE), MAX_SECONDS, filters)
    (result,) = whisper.generate(
        ctranslate2.StorageView.from_array(features[None]),
        [PROMPT],
        max_length=160,
        length_penalty=2,  # Or it may stop at a pause, if the next word is unclear, and miss all the rest.
        suppress_tokens=[-1, *_tokens_outside(vocabulary)],
    )
    return " ".join(re.findall(r"[\w']+", tokenizer.decode(result.sequences_ids[0]).lower()))


def assert_heard(audio, pattern, rate=SAMPLE_RATE, vocabulary=None):
    words = words_in(audio, rate, vocabulary)
    print(f"Whisper heard: {words}")
    assert re.search(pattern, words), f"{pattern!r} is not in {words!r}"


def resampled(audio, rate, new_rate):
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(audio, np.float32)[None], "flt", "mono")
    frame.sample_rate = rate
    resampler = av.AudioResampler("flt", "mono", new_rate)
    return np.concatenate([each.to_ndarray()[0] for each in (*resampler.resample(frame), *resampler.resample(None))])


@cache
def _judge():
    folder = models.recogniser_folder()
    with usual_priority():
        whisper = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=1)
    return whisper, Tokenizer.from_file(str(folder / "tokenizer.json")), np.load(folder / MEL_FILTERS)


@cache
def _tokens_outside(vocabulary):
    if vocabulary is None:
        return []
    tokenizer = _judge()[1]
    spellings = [f" {spelling}" for word in vocabulary for spelling in (word, word.capitalize())]
    inside = {token for text in (*spellings, *".,?!") for token in tokenizer.encode(text, add_special_tokens=False).ids}
    return [token for token in range(tokenizer.token_to_id("<|endoftext|>")) if token not in inside]


def _without_long_pauses(audio, rate):
    """Whisper invents words for a long silence."""
    pieces = np.array_split(audio, max(4 * len(audio) // rate, 1))
    quiet = [not len(piece) or is_quiet(piece) for piece in pieces]
    kept = [piece for index, piece in enumerate(pieces) if not all(quiet[max(index - 1, 0) : index + 2])]
    return np.concatenate([audio[:0], *kept])
