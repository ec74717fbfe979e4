"""What a job tells its worker: when it holds a slot, how its call ended, and the call's measures."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from kame_agent.call import Call, CallReport, Observer
from kame_agent.system.livekit_internals import send_to_worker
from kame_agent.system.telemetry import Measure, sinks

REPORT_SECONDS = 1

Stage = Literal["seated", "over"]


@dataclass(frozen=True)
class Report:
    job: str
    stage: Stage
    outcome: str | None = None
    measures: list[tuple[Measure, float]] = field(default_factory=list)


class JobReporter(Observer):
    """The job's side: it reports on the job's call."""

    def __init__(self, job: str, send: Callable[[Report], object] = send_to_worker) -> None:
        self._job = job
        self._send = send
        self._measures: list[tuple[Measure, float]] = []

    def refused(self, code: str) -> None:
        self._report("over", code)

    def began(self, call: Call) -> None:
        sinks.append(self._note)
        self._reporting = asyncio.create_task(self._report_often())

    async def ended(self, report: CallReport) -> None:
        self._reporting.cancel()
        self._report("over", report.outcome)

    async def aclose(self) -> None:
        """Report the job's end, even if it never asked for a slot."""
        self._report("over")

    def _note(self, measure: Measure, value: float) -> None:
        self._measures.append((measure, value))

    async def _report_often(self) -> None:
        while True:
            self._report("seated")
            await asyncio.sleep(REPORT_SECONDS)

    def _report(self, stage: Stage, outcome: str | None = None) -> None:
        measures, self._measures = self._measures, []
        self._send(Report(self._job, stage, outcome, measures))
