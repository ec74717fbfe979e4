"""The part of a call that one engine serves, and whether that engine is still there."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

from kame_engine.client import EngineClient, OpenCall
from kame_engine.errors import CallError

FROZEN_SECONDS = 1.5
"""Moving costs the model its context, so an engine that stalls for a second keeps its calls."""
PROBE_SECONDS = 1.0
HUNG_ROUNDS = 6
"""An engine that answers status requests may only be slow, and gets this many times `FROZEN_SECONDS`."""
TICK_SECONDS = 0.1


class FrozenError(CallError):
    def __init__(self) -> None:
        super().__init__("lost", "The engine stopped answering. Check its host and its log.")


@dataclass(frozen=True)
class Leg:
    engine: EngineClient
    call: OpenCall
    close: Callable[[], Awaitable[None]]

    async def watch(self) -> NoReturn:
        """Raise once the engine is frozen or its host has vanished, neither of which closes a connection."""
        while True:
            if await self._hangs():
                raise FrozenError

    async def _hangs(self) -> bool:
        answered = self.call.answered
        for _ in range(HUNG_ROUNDS):
            if not await self._stays_at(answered, FROZEN_SECONDS - PROBE_SECONDS):
                return False
            probe = asyncio.create_task(self._responds())
            try:
                if not await self._stays_at(answered, PROBE_SECONDS):
                    return False
                if not (probe.done() and probe.result()):
                    break
            finally:
                probe.cancel()
        return True

    async def _stays_at(self, answered: int, seconds: float) -> bool:
        """It counts ticks and not time, so that a stall of this process isn't blamed on the engine."""
        for _ in range(round(seconds / TICK_SECONDS)):
            await asyncio.sleep(TICK_SECONDS)
            if self.call.answered != answered or self.call.sent == answered:
                return False
        return True

    async def _responds(self) -> bool:
        try:
            await self.engine.status()
        except CallError:
            return False
        return True
