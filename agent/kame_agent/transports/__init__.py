"""Ways in. A transport moves audio and events, and knows nothing of models."""

from collections.abc import AsyncIterator
from typing import Protocol

from kame_agent.events import Event
from kame_engine.frames import Samples


class Transport(Protocol):
    def frames(self) -> AsyncIterator[Samples]:
        """The caller's audio, a frame at a time, until they hang up. It is read only as fast as the speaker answers.

        A live transport that is behind gives a longer piece, which is recognised whole and abridged for the speaker.
        """
        ...

    async def play(self, frame: Samples) -> None:
        """Take a frame of the agent's audio. Waiting here holds the call back, so a paced transport never does."""
        ...

    async def publish(self, event: Event) -> None:
        """Deliver an event. Events come in order, on a task apart from audio."""
        ...
