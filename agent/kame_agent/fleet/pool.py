"""Puts each call on the engine with the most room."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial

from kame_agent.fleet.failover import MovingCall
from kame_agent.fleet.leg import Leg
from kame_engine.client import EngineClient, OpenCall
from kame_engine.errors import CallError, KameError
from kame_engine.protocol import Sampling, Status

log = logging.getLogger(__name__)

ANSWER_SECONDS = 2.0
"""How long a new call waits for an engine that says nothing, if no other has room."""
MOVING_ANSWER_SECONDS = 0.5
STRAGGLER_SECONDS = 0.1
"""How long the first answer waits for the others, to be compared with them."""
_MOST_TELLING_FIRST = ("full", "loading", "unauthorized", "version", "stopped")

Survey = dict[EngineClient, Status | CallError]


class EnginePool:
    """Engines that run the same model. It holds no connection, so it can be pickled and used on any loop."""

    def __init__(self, urls: Sequence[str], token: str | None = None) -> None:
        if not urls:
            raise KameError("No engine is named. Give an address like ws://127.0.0.1:8999.")
        self.engines = [EngineClient(url, token) for url in dict.fromkeys(url.rstrip("/") for url in urls)]

    async def survey(self, seconds: float = ANSWER_SECONDS) -> Survey:
        """Each engine's status, or why it gave none within `seconds`."""
        answers = await asyncio.gather(*(_ask(engine, seconds) for engine in self.engines))
        return dict(zip(self.engines, answers, strict=True))

    @asynccontextmanager
    async def open(self, sampling: Sampling | None = None, live: bool = True) -> AsyncIterator[OpenCall]:
        """Take a slot for the length of the block, or raise `CallError`. A live call moves if its engine is lost."""
        leg = await self._place(sampling, live)
        if len(self.engines) > 1:
            log.info("Placed on the engine at %s", leg.engine.url)
        # A recording has no caller to keep, and half of it from a model that missed the rest would be a wrong result.
        moving = MovingCall(leg, partial(self._place, sampling, live)) if live else None
        try:
            yield moving or leg.call
        finally:
            await (moving.aclose() if moving else leg.close())

    async def _place(self, sampling: Sampling | None, live: bool, lost: Leg | None = None) -> Leg:
        def preference(answer: tuple[EngineClient, Status | CallError]) -> tuple[bool, float, float]:
            engine, status = answer
            room = status.free / status.total if isinstance(status, Status) and status.total else 0
            return lost is not None and engine is lost.engine, -room, random.random()

        refusals = []
        async with aclosing(self._answers(MOVING_ANSWER_SECONDS if lost else ANSWER_SECONDS)) as surveys:
            async for survey in surveys:
                for engine, status in sorted(survey.items(), key=preference):
                    try:
                        _require_suitable(status, lost)
                        stack = AsyncExitStack()
                        return Leg(engine, await stack.enter_async_context(engine.open(sampling, live)), stack.aclose)
                    except CallError as refusal:
                        refusals.append(refusal)
        raise most_telling(refusals)

    async def _answers(self, seconds: float) -> AsyncGenerator[Survey]:
        """Statuses in the order that they come, so that a silent engine holds up no call that another can take."""
        asking = {asyncio.create_task(_ask(engine, seconds)): engine for engine in self.engines}
        try:
            while asking:
                await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                done, _ = await asyncio.wait(asking, timeout=STRAGGLER_SECONDS)
                yield {asking.pop(task): task.result() for task in done}
        finally:
            for task in asking:
                task.cancel()


def ready(survey: Survey) -> list[Status]:
    return [status for status in survey.values() if isinstance(status, Status) and status.state == "ready"]


def free_slots(survey: Survey) -> int:
    return sum(status.free for status in ready(survey) if not status.overloaded)


def most_telling(refusals: Sequence[CallError]) -> CallError:
    return next((each for code in _MOST_TELLING_FIRST for each in refusals if each.code == code), refusals[0])


async def _ask(engine: EngineClient, seconds: float) -> Status | CallError:
    try:
        async with asyncio.timeout(seconds):
            return await engine.status()
    except CallError as error:
        return error
    except TimeoutError:
        return CallError("unreachable", f"The engine at {engine.url} does not answer. Check its host and its log.")


def _require_suitable(status: Status | CallError, lost: Leg | None) -> None:
    """Whether there is room is left to the engine, but for a moving call, which asks ten times a second."""
    if isinstance(status, CallError):
        raise status
    if lost:
        had, has = lost.call.capabilities, status.capabilities
        if not (status.free and has and (has.kind, has.oracle) == (had.kind, had.oracle)):
            raise CallError("full", "The engine has no room for such a call.")
