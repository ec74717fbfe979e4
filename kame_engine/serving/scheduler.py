"""Who holds which slot, and what the next step contains. It has no tensors, threads or clock of its own."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from kame_engine.errors import CallError
from kame_engine.frames import FRAME_SAMPLES, FRAME_SECONDS, Samples
from kame_engine.protocol import WINDOW, Hint, Sampling, require
from kame_engine.speaker import Begin, Finish, Hear, Work

MAX_WAITING_HINTS = 1_024
OVERLOAD_SECONDS = 1.0
"""Live frames must be late for this long to count as overload, so that one hiccup turns nobody away."""
PAST_THE_WINDOW = f"At most {WINDOW} frames may be unanswered; wait for the replies."
_WRONG_SHAPE = f"A frame holds {FRAME_SAMPLES} mono samples."


@dataclass(eq=False)
class Seat:
    """One call's place in the scheduler."""

    slot: int
    live: bool
    opening: Sampling | None
    frames: deque[tuple[Samples, float]] = field(default_factory=deque)
    hints: list[Hint] = field(default_factory=list)
    heard: int = 0
    ending: bool = False


class Scheduler:
    def __init__(self, slots: int) -> None:
        self.total = slots
        self.late_frames = 0
        self._seats: dict[int, Seat] = {}
        self._abandoned: dict[int, Seat] = {}
        self._waiting: set[int] = set()
        self._late_since: float | None = None
        self._late_at = 0.0

    @property
    def free(self) -> int:
        return self.total - len(self._seats)

    def overloaded(self, now: float) -> bool:
        if self._late_since is None or not any(seat.live for seat in self._seats.values()):
            return False
        waiting = any(seat.live and seat.frames for seat in self._seats.values())
        still_late = waiting or now - self._late_at < OVERLOAD_SECONDS
        return still_late and self._late_at - self._late_since >= OVERLOAD_SECONDS

    def join(self, sampling: Sampling, live: bool, now: float) -> Seat:
        if not self.free:
            raise CallError("full", f"The engine is full ({self.total} in use). Try again soon, or add an engine.")
        if live and self.overloaded(now):
            raise CallError("full", "The engine is overloaded and takes no new call. Try again soon, or add an engine.")
        slot = next(slot for slot in range(self.total) if slot not in self._seats)
        self._seats[slot] = Seat(slot, live, sampling)
        self._waiting.add(slot)
        return self._seats[slot]

    def push(self, seat: Seat, audio: Samples, now: float) -> None:
        require(not seat.ending, "A frame came after the call's end.")
        require(audio.shape == (FRAME_SAMPLES,), _WRONG_SHAPE)
        require(len(seat.frames) < WINDOW, PAST_THE_WINDOW)
        seat.frames.append((audio, now))
        self._waiting.add(seat.slot)

    def hint(self, seat: Seat, hint: Hint) -> None:
        require(len(seat.hints) < MAX_WAITING_HINTS, f"At most {MAX_WAITING_HINTS} hints may wait for their frames.")
        seat.hints.append(hint)

    def end(self, seat: Seat) -> None:
        """Finish the call once its waiting frames are stepped."""
        if not seat.ending:
            seat.ending = True
            self._waiting.add(seat.slot)

    def leave(self, seat: Seat) -> None:
        """Free the slot at once, dropping what waits."""
        seat.ending = True
        if self._seats.get(seat.slot) is seat:
            del self._seats[seat.slot]
            self._waiting.discard(seat.slot)
            if seat.opening is None:
                self._abandoned[seat.slot] = seat
        if not any(other.live for other in self._seats.values()):
            self._late_since = None

    def next_batch(self, now: float) -> list[tuple[Seat, Work]]:
        """One item for every call that has something ready."""
        if not (self._waiting or self._abandoned):
            return []
        abandoned, self._abandoned = self._abandoned, {}
        batch: list[tuple[Seat, Work]] = [(seat, Finish(slot)) for slot, seat in abandoned.items()]
        waits: list[float] = []
        for slot in sorted(self._waiting - abandoned.keys()):
            seat = self._seats[slot]
            if seat.opening is not None:
                batch.append((seat, Begin(slot, seat.opening)))
                seat.opening = None
            elif seat.frames:
                audio, arrived = seat.frames.popleft()
                batch.append((seat, Hear(slot, _tamed(audio), self._due_hints(seat))))
                seat.heard += 1
                if seat.live:
                    waits.append(now - arrived)
            else:
                batch.append((seat, Finish(slot)))
                del self._seats[slot]
            if slot not in self._seats or not (seat.frames or seat.ending):
                self._waiting.remove(slot)
        self._note_waits(waits, now)
        return batch

    @staticmethod
    def _due_hints(seat: Seat) -> list[Hint]:
        due = [hint for hint in seat.hints if (hint.frame or 0) <= seat.heard]
        if due:
            seat.hints = [hint for hint in seat.hints if (hint.frame or 0) > seat.heard]
        return due

    def _note_waits(self, waits: list[float], now: float) -> None:
        late = sum(wait > FRAME_SECONDS for wait in waits)
        self.late_frames += late
        # One caller who sends faster than real time is always late, so it takes a majority.
        if 2 * late > len(waits):
            self._late_since = now if self._late_since is None else self._late_since
            self._late_at = now
        elif waits:
            self._late_since = None


def _tamed(audio: Samples) -> Samples:
    return audio if np.abs(audio).max() <= 1 else np.nan_to_num(audio).clip(-1, 1)
