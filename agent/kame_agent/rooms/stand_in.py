"""A worker that turns rooms away while the agent loads, so that a phone hears why and does not ring in vain."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from livekit.agents import JobContext, JobExecutorType

from kame_agent.call import CallOptions
from kame_agent.rooms.access import LiveKitAccess
from kame_agent.rooms.admission import Admission, admit, leave_if_replaced
from kame_agent.rooms.health import FULL_LOAD, AgentHealth
from kame_agent.rooms.job import end_job, start_job
from kame_agent.rooms.reports import JobReporter
from kame_agent.rooms.worker import agent_server
from kame_agent.settings import Settings
from kame_agent.system.tasks import first_of

log = logging.getLogger(__name__)


async def stand_in(settings: Settings, options: CallOptions, health: AgentHealth) -> None:
    """Run until the agent's own worker has registered, and the last phone has heard its message.

    That worker can't start this early, since its processes fork from one that has imported what the assistants need.
    """
    access, loop = LiveKitAccess.from_settings(settings), asyncio.get_running_loop()

    async def turn_away(job: JobContext) -> None:
        reporter = JobReporter(job.job.id, lambda report: loop.call_soon_threadsafe(health.take, report))
        await start_job(partial(admit, job, None), replace(options, observers=(reporter,)), access, False, job)
        await leave_if_replaced(access, job)

    server = agent_server(access, lambda: FULL_LOAD, num_idle_processes=0, job_executor_type=JobExecutorType.THREAD)
    admission = Admission(access, health, is_loading=True)
    server.rtc_session(
        turn_away, agent_name=settings.agent_name or "", on_request=admission.consider, on_session_end=end_job
    )
    server.on("worker_registered", lambda *_: log.info("Rooms that no other agent takes are turned away for now"))
    try:
        await first_of(server.run(), health.registered.wait())
    finally:
        await server.aclose()
