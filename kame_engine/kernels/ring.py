"""What attention is given: one layer's cache, and where each row stands in it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Ring:
    entries: Tensor
    """[slots, 2, heads, context, head dim]: rotated keys, then values."""
    scales: Tensor | None
    """[slots, 2, heads, context], where the entries are int8."""
    sinks: int = 0
    """How many of the first entries are never overwritten."""

    def index(self, position: int) -> int:
        context = self.entries.shape[3]
        return position if position < context else self.sinks + (position - self.sinks) % (context - self.sinks)


@dataclass(frozen=True)
class Window:
    slots: Tensor
    steps: Tensor
    """The steps that each row's call has taken before this one; negative for an idle row."""
    rotation: Tensor
    """[1, rows, positions in a step, head dim / 2, 2] cosines and sines. With sinks, a second set for their queries."""
    host: Sequence[tuple[int, int]] | None
    """`slots` and `steps` as numbers."""
