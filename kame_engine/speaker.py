"""What an engine steps: the speech model, or anything else that turns frames and hints into frames and text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kame_engine.frames import Samples
from kame_engine.protocol import Capabilities, Hint, HintUsed, Sampling


@dataclass(frozen=True)
class Begin:
    """A new call takes this slot. Nothing of the slot's last call may reach it."""

    slot: int
    sampling: Sampling


@dataclass(frozen=True)
class Hear:
    """The slot's next frame, finite and within -1 to 1, with the hints that fall due at it."""

    slot: int
    audio: Samples
    hints: Sequence[Hint] = ()


@dataclass(frozen=True)
class Finish:
    """The slot's call is over, however it ended."""

    slot: int


Work = Begin | Hear | Finish


@dataclass(frozen=True)
class Reply:
    audio: Samples | None = None
    text: str = ""
    hints_used: Sequence[HintUsed] = ()


class Speaker(Protocol):
    capabilities: Capabilities
    slots: int

    def step(self, batch: Sequence[Work]) -> list[Reply]:
        """Answer each item, in order. A batch names a slot once at most, and all come on one thread."""
        ...
