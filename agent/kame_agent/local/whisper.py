"""Whisper, through CTranslate2."""

import math
import threading
from pathlib import Path

import ctranslate2
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from kame_agent.local.cores import Cores
from kame_agent.local.store import MEL_FILTERS
from kame_engine.errors import KameError

RATE = 16_000
MAX_SECONDS = 30
CPU_SECONDS = 10
"""The encoder's cost follows its context, so a CPU gets less than the trained 30 s. With less still, Whisper loops."""
TOKENS_PER_SECOND = 12
"""Nobody speaks this fast, so a transcript that does is a loop."""
MAX_TOKENS = 220
SHORT_SECONDS = 2
"""A word or two suffers most from a short context, so one that is doubtful is heard again with the whole."""
DOUBTFUL_SCORE = -1.0
INVENTED_SCORE = -1.5
INVENTED_WORD_SCORE = -2.5
"""Real words score lower alone than in a sentence."""
_WINDOW = np.hanning(401)[:-1].astype(np.float32)
_HOP = 160


class Whisper:
    def __init__(self, folder: Path, language: str, cores: Cores, **placement: object) -> None:
        self._model = ctranslate2.models.Whisper(str(folder), **placement)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._filters = np.load(folder / MEL_FILTERS)
        self._cores = cores
        self._context = CPU_SECONDS if self._model.device == "cpu" else MAX_SECONDS
        task = [f"<|{language}|>", "<|transcribe|>"] if self._model.is_multilingual else []
        if self._tokenizer.token_to_id(f"<|{language}|>") is None or not (task or language == "en"):
            raise KameError(f"This Whisper model doesn't know the language {language!r}. Check --language and --stt.")
        self._prompt = ["<|startoftranscript|>", *task, "<|notimestamps|>"]

    def transcribe(self, audio: NDArray[np.float32], abandoned: threading.Event) -> str:
        """The words in at most 30 s of 16 kHz speech."""
        seconds = len(audio) / RATE
        context = min(max(self._context, math.ceil(seconds) + 2), MAX_SECONDS)
        limit = min(8 + int(TOKENS_PER_SECOND * seconds), MAX_TOKENS)
        tokens, score = self._decode(audio, context, limit, abandoned)
        doubtful = seconds < SHORT_SECONDS and score < DOUBTFUL_SCORE
        if tokens and context < MAX_SECONDS and (len(tokens) >= limit or _repeats(tokens) or doubtful):
            tokens, _ = self._decode(audio, MAX_SECONDS, limit, abandoned)
        return "" if len(tokens) >= limit else self._tokenizer.decode(tokens).strip()

    def _decode(
        self, audio: NDArray[np.float32], context: int, limit: int, abandoned: threading.Event
    ) -> tuple[list[int], float]:
        """The tokens, unless they seem invented, and their mean log probability."""
        features = ctranslate2.StorageView.from_array(log_mel(audio, context, self._filters)[None])
        with self._cores:
            encoded = None if abandoned.is_set() else self._model.encode(features)
            if abandoned.is_set():
                return [], 0
            (result,) = self._model.generate(
                encoded,
                [self._prompt],
                beam_size=1,
                max_length=2 * limit,  # CTranslate2 generates half of it at most.
                return_scores=True,
                return_no_speech_prob=True,
            )
        score = result.scores[0]
        least = INVENTED_WORD_SCORE if len(audio) < SHORT_SECONDS * RATE else INVENTED_SCORE
        invented = score < least or (score < DOUBTFUL_SCORE and result.no_speech_prob > 0.6)
        return [] if invented else result.sequences_ids[0], score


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


def _repeats(tokens: list[int]) -> bool:
    """Whether the text ends by saying a phrase of several tokens twice."""
    return any(tokens[-size:] == tokens[-2 * size : -size] for size in range(4, len(tokens) // 2 + 1))
