"""Whisper, through CTranslate2."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import ctranslate2
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from kame_agent.conversation.words import words_of
from kame_agent.local.load import Queueing
from kame_agent.local.scheduler import Job
from kame_agent.local.store import MEL_FILTERS
from kame_engine.errors import KameError

RATE = 16_000
MAX_SECONDS = 30
CPU_SECONDS = 10
"""The encoder's cost follows its context, so a CPU gets less than the trained 30 s. With less still, Whisper loops."""
TOKENS_PER_SECOND = 12
"""Nobody speaks this fast, so a transcript that does is a loop."""
MAX_TOKENS = 220
MAX_KEYWORD_TOKENS = 200
SHORT_SECONDS = 2
"""A word or two suffers most from a short context, which may write it twice. It is then heard again with the whole."""
LONGEST_DIGIT = len("seven")
REPLY_SECONDS = 3
DOUBTFUL_SCORE = -1.0
INVENTED_SCORE = -1.5
INVENTED_WORD_SCORE = -2.5
"""Real words score lower alone than in a sentence."""
_WINDOW = np.hanning(401)[:-1].astype(np.float32)
_HOP = 160

Clip = Job[NDArray[np.float32]]
"""At most 30 s of 16 kHz speech."""


class Listening(NamedTuple):
    """A clip's `variant`."""

    language: str
    keywords: str = ""
    asked: str = ""

    @classmethod
    def of(cls, clip: Clip, language: str, keywords: str, asked: str) -> "Listening":
        """The question helps with a short reply. A longer one is its own context, and would copy its style."""
        return cls(language, keywords, asked if len(clip.input) < REPLY_SECONDS * RATE and not clip.speculative else "")


class Whisper:
    """A recogniser of whole clips, a batch at a time."""

    at_once = 2

    def __init__(self, folder: Path, *languages: str, **placement: object) -> None:
        """The first of `languages` is that of a clip with no variant."""
        self.queueing = Queueing(1)
        self._model = ctranslate2.models.Whisper(str(folder), **placement)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._filters = np.load(folder / MEL_FILTERS)
        self._context = CPU_SECONDS if self._model.device == "cpu" else MAX_SECONDS
        for language in languages:
            if self._tokenizer.token_to_id(f"<|{language}|>") is None or not (
                self._model.is_multilingual or language == "en"
            ):
                raise KameError(
                    f"This Whisper model doesn't know the language {language!r}. Check --language and --stt."
                )
        self._usual = Listening(languages[0])

    def can_batch(self, batch: Sequence[Clip], job: Clip) -> bool:
        return self._context_for(batch[0]) == self._context_for(job)

    def run(self, batch: Sequence[Clip], give_way: Callable[[], None]) -> list[dict[str, str]]:
        context = self._context_for(batch[0])
        listening = batch[0].variant or self._usual
        heard = self._decode(batch, context, give_way, listening)
        texts = {clip: self._text(clip, tokens) for clip, tokens in heard.items()}
        # A noise can come out as the prompt, and "Book it" would be a yes.
        unasked = listening._replace(asked="")
        echoes = [clip for clip in heard if _is_part_of(texts[clip], listening.asked)]
        for clip, again in self._decode(echoes, context, give_way, unasked).items():
            heard[clip], texts[clip] = again, self._text(clip, again)
        # The whole context costs three times as much, and a partial transcript is soon replaced anyway.
        if context < MAX_SECONDS and not batch[0].speculative:
            doubtful = [clip for clip in heard if _is_doubtful(clip, heard[clip], texts[clip])]
            for clip, tokens in self._decode(doubtful, MAX_SECONDS, give_way, unasked if echoes else listening).items():
                texts[clip] = _second_hearing(texts[clip], self._text(clip, tokens))
        return [{"text": texts.get(clip, "")} for clip in batch]

    def _prompt(self, listening: Listening) -> list[str]:
        """Keywords and the question go in as what was said before, which is how Whisper is told what to expect."""
        before = []
        keywords = f" {listening.keywords}." if listening.keywords else ""
        asked = f" {listening.asked[:1].upper()}{listening.asked[1:]}{'.' * listening.asked[-1:].isalnum()}".rstrip()
        if keywords or asked:
            ids = self._tokenizer.encode(keywords, add_special_tokens=False).ids[:MAX_KEYWORD_TOKENS]
            ids = (ids + self._tokenizer.encode(asked, add_special_tokens=False).ids)[-MAX_KEYWORD_TOKENS:]
            before = ["<|startofprev|>", *(self._tokenizer.id_to_token(each) or "" for each in ids)]
        task = [f"<|{listening.language}|>", "<|transcribe|>"] if self._model.is_multilingual else []
        return [*before, "<|startoftranscript|>", *task, "<|notimestamps|>"]

    def _text(self, clip: Clip, tokens: list[int]) -> str:
        """It is empty for a loop, unless that is of one word, and how often it was said can't matter."""
        text = self._tokenizer.decode(tokens).strip()
        if len(tokens) < _token_limit(clip):
            return text
        word = text.partition(" ")[0]
        is_one_word = _is_short(clip) and _is_doubled(text.rpartition(" ")[0])
        return word if is_one_word and sum(map(str.isalpha, word)) > LONGEST_DIGIT else ""

    def _context_for(self, clip: Clip) -> int:
        return min(max(self._context, math.ceil(len(clip.input) / RATE) + 2), MAX_SECONDS)

    def _decode(
        self, clips: Sequence[Clip], context: int, give_way: Callable[[], None], listening: Listening
    ) -> dict[Clip, list[int]]:
        """Each wanted clip's tokens, unless they seem invented."""
        inputs = {}
        for clip in clips:
            if not clip.abandoned.is_set():
                inputs[clip] = log_mel(clip.input, context, self._filters)[None]
                if self._model.device == "cpu":  # There a batch speeds up only the decoder.
                    inputs[clip] = np.array(self._model.encode(ctranslate2.StorageView.from_array(inputs[clip])))
                    give_way()
        if not (clips := [clip for clip in inputs if not clip.abandoned.is_set()]):
            return {}
        prompt, limit = self._prompt(listening), max(map(_token_limit, clips))
        results = self._model.generate(
            ctranslate2.StorageView.from_array(np.concatenate([inputs[clip] for clip in clips])),
            [prompt] * len(clips),
            beam_size=1,
            max_length=limit + max(limit, len(prompt)),  # CTranslate2 generates half of it at most.
            return_scores=True,
            return_no_speech_prob=True,
        )
        heard = {}
        for clip, result in zip(clips, results, strict=True):
            score = result.scores[0]
            least = INVENTED_WORD_SCORE if _is_short(clip) else INVENTED_SCORE
            invented = score < least or (score < DOUBTFUL_SCORE and result.no_speech_prob > 0.6)
            heard[clip] = [] if invented else result.sequences_ids[0]
        return heard


def log_mel(audio: NDArray[np.float32], seconds: int, filters: NDArray[np.float32]) -> NDArray[np.float32]:
    """Whisper's features of `audio`, padded with silence to `seconds`. The padding costs no transform."""
    frames = seconds * RATE // _HOP
    padded = np.pad(audio, (0, min(len(_WINDOW), seconds * RATE - len(audio))))
    padded = np.pad(padded, len(_WINDOW) // 2, mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(_WINDOW))[::_HOP][:frames]
    mel = np.full((filters.shape[1], frames), -10, np.float32)
    power = np.abs(np.fft.rfft(windows * _WINDOW)) ** 2
    mel[:, : len(windows)] = np.log10(np.maximum(power @ filters, 1e-10)).T
    return (np.maximum(mel, mel.max() - 8) + 4) / 4


def _token_limit(clip: Clip) -> int:
    return min(8 + TOKENS_PER_SECOND * len(clip.input) // RATE, MAX_TOKENS)


def _is_short(clip: Clip) -> bool:
    return len(clip.input) < SHORT_SECONDS * RATE


def _is_part_of(text: str, asked: str) -> bool:
    return bool(words_of(text)) and set(words_of(text)) <= set(words_of(asked))


def _is_doubtful(clip: Clip, tokens: list[int], text: str) -> bool:
    if len(tokens) >= _token_limit(clip):
        return not text
    return _repeats(tokens) or (_is_short(clip) and _is_doubled(text))


def _is_doubled(text: str) -> bool:
    """Whether `text` is one word over and over, which a short context makes of a word that was said once."""
    return len(words := words_of(text)) > 1 and len(set(words)) == 1


def _second_hearing(first: str, second: str) -> str:
    """Of a doubled word, the whole context knows better how often it was said, but not which word it was."""
    said_once = len(words_of(second)) <= 1 and not any(map(str.isdigit, second))
    return first.split()[-1] if _is_doubled(first) and said_once else second


def _repeats(tokens: list[int]) -> bool:
    """Whether the text ends by saying a phrase of several tokens twice."""
    return any(tokens[-size:] == tokens[-2 * size : -size] for size in range(4, len(tokens) // 2 + 1))
