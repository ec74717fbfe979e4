"""The speech model as a speaker: it keeps each call's position, sampling, hint and text, and steps them together."""

import secrets
from collections.abc import Sequence

from kame_engine.checkpoint.lm_config import GenerationDefaults
from kame_engine.frames import FRAME_SAMPLES, Samples
from kame_engine.kernels.noise import noise_key
from kame_engine.model.config import LMConfig
from kame_engine.protocol import Capabilities, HintUsed, Sampling
from kame_engine.runtime.batch import Row
from kame_engine.runtime.runner import Runner
from kame_engine.speaker import Begin, Finish, Hear, Reply, Work
from kame_engine.text.decoder import TextDecoder
from kame_engine.text.oracle import OracleCursor
from kame_engine.text.tokenizer import Tokenizer


class _Conversation:
    def __init__(self, config: LMConfig, tokenizer: Tokenizer, usual: GenerationDefaults, asked: Sampling) -> None:
        def top_k(given: int | None, default: int, vocabulary: int) -> int:
            chosen = default if given is None else given
            return chosen if 0 < chosen < vocabulary else vocabulary

        self._config = config
        self._seed = secrets.randbits(63) if asked.seed is None else asked.seed
        self._sampling = (
            top_k(asked.top_k, usual.top_k, config.card),
            top_k(asked.text_top_k, usual.text_top_k, config.text_outputs),
            usual.temperature if asked.temperature is None else asked.temperature,
            usual.text_temperature if asked.text_temperature is None else asked.text_temperature,
        )
        self._position = 0
        self._cursor = OracleCursor(tokenizer, config.text_card, config.text_padding)
        self._text = TextDecoder(tokenizer)
        self._hints_used: list[HintUsed] = []

    def row(self, work: Begin | Hear) -> Row:
        audio, hints = (work.audio, work.hints) if isinstance(work, Hear) else (None, ())
        oracle, self._hints_used = self._cursor.advance(hints)
        return Row(work.slot, self._position, oracle, noise_key(self._seed, self._position), *self._sampling, audio)

    def reply(self, result: Samples) -> Reply:
        self._position += 1
        if self._position <= self._config.first_output_step:
            return Reply(hints_used=self._hints_used)
        return Reply(result[:FRAME_SAMPLES], self._text.push(int(result[FRAME_SAMPLES])), self._hints_used)

    def finish(self) -> Reply:
        return Reply(text=self._text.flush(), hints_used=self._cursor.drop())


class ModelSpeaker:
    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, defaults: GenerationDefaults, capabilities: Capabilities, slots: int
    ) -> None:
        self.capabilities = capabilities
        self.slots = slots
        self.runner = runner
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._calls: dict[int, _Conversation] = {}

    def step(self, batch: Sequence[Work]) -> list[Reply]:
        rows = []
        for work in batch:
            if isinstance(work, Begin):
                config = self.runner.step.config
                self._calls[work.slot] = _Conversation(config, self._tokenizer, self._defaults, work.sampling)
            if not isinstance(work, Finish):
                rows.append(self._calls[work.slot].row(work))
        results = iter(self.runner.run(rows) if rows else ())
        return [
            self._calls.pop(work.slot).finish()
            if isinstance(work, Finish)
            else self._calls[work.slot].reply(next(results))
            for work in batch
        ]
