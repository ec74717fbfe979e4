"""Judging what a caller heard through a fault."""

import itertools
import statistics
from dataclasses import dataclass

from tests.soak.words import echoes

SETTLED, FAULT = 3, 7
"""Seconds into a call: the usual delay is measured from the first, and every fault begins at the second."""
MARGIN_SECONDS = 0.08


@dataclass(frozen=True)
class Limits:
    lost: float = 0.04
    """Seconds of speech. Two packets are what the gap at a fault's edge can cost the word that it falls in."""
    delay: float = 1.5
    recovery: float = 3


def judge(plan, heard, end, limits):
    """What was measured, and whether it passes, for a fault that is over at `end`."""
    words = [echo for echo in echoes(plan.words, heard, plan.speed) if echo.start >= SETTLED]
    struck = FAULT - 1  # Words that are on their way meet the fault too.
    lost = sum(echo.lost for echo in words + echoes(plan.guest or [], heard) if echo.start >= struck)
    before = [echo.delay for echo in words if echo.delay and echo.start < struck]
    after = [echo for echo in words if echo.delay and echo.start >= struck]
    if not before or not words[-1].delay:
        return "the words did not come back", False
    usual, worst = statistics.median(before), max(echo.delay for echo in after)
    back = _back_at(after, usual + MARGIN_SECONDS)
    recovery = "not back" if back is None else f"back after {back - end:.1f} s" if back > end else "back at once"
    measured = (
        f"delay {1000 * usual:.0f} ms, at worst {1000 * worst:.0f}, {recovery}; {1000 * lost:.0f} ms of speech lost"
    )
    in_time = back is not None and back - end <= limits.recovery
    return measured, in_time and lost <= limits.lost and worst <= limits.delay


def _back_at(words, limit):
    """When the first word was heard from which the delay stays within `limit`. One late word alone is jitter."""
    late = [index for index, pair in enumerate(itertools.pairwise(words)) if all(word.delay > limit for word in pair)]
    first = late[-1] + 2 if late else 0
    return words[first].start + words[first].delay if first < len(words) else None
