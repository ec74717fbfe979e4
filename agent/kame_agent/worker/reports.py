"""What a job tells its worker: when it holds a slot, how its call ended, and the call's measures.

LiveKit already carries a job's log records to the worker, on every platform, so reports travel as records too.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Literal

from kame_agent.telemetry import Measure, observers
from kame_engine.client import OpenCall, SlotSource
from kame_engine.errors import CallError
from kame_engine.protocol import Sampling

REPORT_SECONDS = 1
_channel = logging.getLogger(__name__)

Stage = Literal["seated", "over"]


@dataclass(frozen=True)
class Report:
    job: str
    stage: Stage
    outcome: str | None = None
    measures: list[tuple[Measure, float]] = field(default_factory=list)


class ReportedSlots:
    """The job's side: a source of slots that reports on the call which takes one."""

    def __init__(self, source: SlotSource, job: str) -> None:
        self._source = source
        self._job = job
        self._measures: list[tuple[Measure, float]] = []

    @asynccontextmanager
    async def open(self, sampling: Sampling | None = None, live: bool = True) -> AsyncIterator[OpenCall]:
        outcome = "hung_up"
        observers.append(self._note)
        try:
            async with self._source.open(sampling, live) as call:
                reporting = asyncio.create_task(self._report_often())
                try:
                    yield call
                finally:
                    reporting.cancel()
        except Exception as error:
            outcome = error.code if isinstance(error, CallError) else "failed"
            raise
        finally:
            observers.remove(self._note)
            self._report("over", outcome)

    async def aclose(self) -> None:
        """A job can end without ever having asked for a slot."""
        self._report("over")

    def _note(self, measure: Measure, value: float) -> None:
        self._measures.append((measure, value))

    async def _report_often(self) -> None:
        while True:
            self._report("seated")
            await asyncio.sleep(REPORT_SECONDS)

    def _report(self, stage: Stage, outcome: str | None = None) -> None:
        measures, self._measures = self._measures, []
        _channel.info("report", extra={"report": Report(self._job, stage, outcome, measures)})


@contextmanager
def receiving(take: Callable[[Report], None]) -> Iterator[None]:
    """The worker's side: `take` gets each report on this loop, and none reaches the log."""
    loop = asyncio.get_running_loop()

    class Receiver(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            loop.call_soon_threadsafe(take, vars(record)["report"])

    _channel.setLevel(logging.INFO)
    _channel.propagate = False
    _channel.addHandler(receiver := Receiver())
    try:
        yield
    finally:
        _channel.removeHandler(receiver)
