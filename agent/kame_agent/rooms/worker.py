"""The LiveKit worker: it registers for dispatch, and gives each room a process with a Call in it."""

import asyncio
import logging
import math
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from livekit.agents import AgentServer, JobContext, JobProcess
from livekit.agents.utils.aio import cancel_and_wait

from kame_agent.call import CallOptions
from kame_agent.fleet.pool import EnginePool
from kame_agent.host import Host
from kame_agent.rooms.access import LiveKitAccess
from kame_agent.rooms.admission import Admission, admit, leave_if_replaced
from kame_agent.rooms.health import AgentHealth
from kame_agent.rooms.job import end_job, import_for_calls, prepare_process, start_job
from kame_agent.rooms.job_calls import JobCalls, JobUpdate, send_update
from kame_agent.rooms.latest_options import LatestOptions
from kame_agent.rooms.reports import JobReporter
from kame_agent.settings import Settings
from kame_agent.store.updates import Updates
from kame_agent.system.livekit_internals import keep_hearing_ctrl_c, receiving_from_jobs
from kame_agent.system.logs import label_records
from kame_agent.system.process import Drain

log = logging.getLogger(__name__)

MAX_IDLE_PROCESSES = 4
PROCESS_START_SECONDS = 60


async def run_agent(settings: Settings, host: Host, health: AgentHealth, drain: Drain) -> None:
    """Take calls until cancelled."""
    access, engines, options = LiveKitAccess.from_settings(settings), host.engines, host.options
    assert engines
    await access.check()
    folder = TemporaryDirectory(prefix="kame-")
    latest = LatestOptions(options, Path(folder.name))
    host.on_reload.append(latest.publish)
    server = _build_server(access, latest, health.load)
    admission = Admission(access, health)

    def registered(*_: object) -> None:
        if not health.server:
            health.server = server
            drain.include(partial(admission.drain, server))
        log.info("The agent is registered with LiveKit at %s. %s", access.url, _how_to_reach(settings.agent_name))
        health.registered.set()

    server.rtc_session(
        partial(_enter_job, engines, latest, access, settings.allow_hints),
        agent_name=settings.agent_name or "",
        on_request=admission.consider,
        on_session_end=end_job,
    )
    server.on("worker_registered", registered)
    job_calls = JobCalls(host.calls, access)
    following = [
        asyncio.create_task(each) for each in (health.follow(engines, options.oracles), job_calls.watch(server))
    ]
    with receiving_from_jobs(lambda news: job_calls.take(news) if isinstance(news, JobUpdate) else health.take(news)):
        try:
            await server.run()
        finally:
            await cancel_and_wait(*following)
            await server.aclose()
            folder.cleanup()


def _prepare(latest: LatestOptions, process: JobProcess) -> None:
    label_records()
    process.userdata[CallOptions] = options = latest.get()
    prepare_process(options, process)


async def _enter_job(
    engines: EnginePool,
    latest: LatestOptions,
    access: LiveKitAccess,
    allow_hints: bool,
    job: JobContext,
) -> None:
    reporter = JobReporter(job.job.id)
    job.add_shutdown_callback(reporter.aclose)
    if (options := latest.get()) is not job.proc.userdata.get(CallOptions):  # There has been a reload.
        import_for_calls(options)
    options = replace(options, observers=(*options.observers, reporter, Updates(partial(send_update, job.job.id))))
    await start_job(partial(admit, job, engines), options, access, allow_hints, job)
    await leave_if_replaced(access, job)


def _build_server(access: LiveKitAccess, latest: LatestOptions, load: Callable[[], float]) -> AgentServer:
    options = latest.get()
    # The end-of-turn model takes 240 MB, which jobs share if it is loaded before they fork. Only a recogniser needs it.
    listens = any(oracle.stt for oracle in options.oracles)
    os.environ.setdefault("LIVEKIT_AGENTS_PRELOAD_LOCAL_INFERENCE", str(int(listens)))
    keep_hearing_ctrl_c()
    return agent_server(
        access,
        load,
        num_idle_processes=min(os.cpu_count() or 1, MAX_IDLE_PROCESSES),
        initialize_process_timeout=PROCESS_START_SECONDS,
        preload_modules=[
            f"{__package__}.forkserver",
            __name__,
            *(["kame_agent.oracle.oracle"] if options.oracles else []),
        ],
        setup_fnc=partial(_prepare, latest),
    )


def agent_server(access: LiveKitAccess, load: Callable[[], float], **how_jobs_run: Any) -> AgentServer:
    """A worker that never gives up on LiveKit, and leaves every offer to its `Admission`."""
    return AgentServer(
        ws_url=access.url,
        api_key=access.key,
        api_secret=access.secret,
        http_proxy=access.proxy,
        max_retry=sys.maxsize,
        load_fnc=load,
        load_threshold=math.inf,  # Any other makes an idle worker refuse a burst of calls.
        host="127.0.0.1",
        port=0,
        **how_jobs_run,
    )


def _how_to_reach(agent_name: str | None) -> str:
    dispatch = f"It joins only rooms that dispatch {agent_name!r}" if agent_name else "It joins every new room"
    flag = f" --agent-name {agent_name}" if agent_name else ""
    return f"{dispatch}; `kame token{flag}` prints a way in for the Agents Playground."
