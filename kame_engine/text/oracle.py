"""A call's place in its hint."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kame_engine.protocol import MAX_HINT_CHARS, Hint, HintUsed
from kame_engine.text.tokenizer import Tokenizer

# No piece spans the end of a word, so text up to there has the same tokens whatever follows.
_WHOLE_WORDS = re.compile(r".*\S(?= )", re.DOTALL)


@dataclass
class _Reading:
    id: str
    text: str = ""
    done: bool = False
    tokens: list[int] = field(default_factory=list)
    stale: bool = True
    fed: int = -1
    """Tokens fed after the start token, or -1 before it."""
    reported: bool = False


class OracleCursor:
    """Feeds the start token, then the tokens of the whole text, one a frame, and padding while it waits."""

    def __init__(self, tokenizer: Tokenizer, start: int, padding: int) -> None:
        self._tokenizer = tokenizer
        self._start = start
        self._padding = padding
        self._reading: _Reading | None = None

    def advance(self, hints: Sequence[Hint] = ()) -> tuple[int, list[HintUsed]]:
        """Take the hints that are due, and give this frame's token and the hints that ended."""
        used: list[HintUsed] = []
        for hint in hints:
            if self._reading is None or self._reading.id != hint.id:
                used += self.drop()
                self._reading = _Reading(hint.id)
            if not self._reading.done:
                self._reading.text = (self._reading.text + hint.text)[:MAX_HINT_CHARS]
                self._reading.done = hint.done
                self._reading.stale = True
        reading = self._reading
        if reading is None or reading.reported:
            return self._padding, used
        token = self._next_token(reading)
        if reading.done and reading.fed >= len(reading.tokens):
            reading.reported = True
            used.append(HintUsed(reading.id, len(reading.text), complete=True))
        return token, used

    def drop(self) -> list[HintUsed]:
        reading, self._reading = self._reading, None
        if reading is None or reading.reported:
            return []
        said = self._tokenizer.decode(reading.tokens[: max(reading.fed, 0)])
        return [HintUsed(reading.id, min(len(said), len(reading.text)), complete=False)]

    def _next_token(self, reading: _Reading) -> int:
        if reading.stale:
            words = _WHOLE_WORDS.match(reading.text)
            reading.tokens = self._tokenizer.encode(reading.text if reading.done else words[0] if words else "")
            reading.stale = False
        if reading.fed < 0 and (reading.tokens or reading.done):
            reading.fed = 0
            return self._start
        if 0 <= reading.fed < len(reading.tokens):
            reading.fed += 1
            return reading.tokens[reading.fed - 1]
        return self._padding
