"""A line test: each frame comes straight back."""

from collections.abc import Sequence

from kame_engine.protocol import Capabilities
from kame_engine.speaker import Hear, Reply, Work

DEFAULT_SLOTS = 128


class EchoSpeaker:
    capabilities = Capabilities(model="echo", kind="echo", oracle=False)

    def __init__(self, slots: int | None = None) -> None:
        self.slots = slots or DEFAULT_SLOTS

    def step(self, batch: Sequence[Work]) -> list[Reply]:
        return [Reply(work.audio if isinstance(work, Hear) else None) for work in batch]
