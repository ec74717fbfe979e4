"""One room's job, from dispatch to shutdown. It runs in a process of its own."""

import asyncio
import logging

from livekit import rtc
from livekit.agents import AutoSubscribe, JobContext, JobProcess
from livekit.agents.utils import http_context
from livekit.agents.utils.aio import cancel_and_wait

from kame_agent.call import CallOptions
from kame_agent.phone.options import PhoneOptions
from kame_agent.worker.commands import Commands
from kame_agent.worker.visit import Visit, is_person, people
from kame_engine.client import SlotSource


def prepare_process(options: CallOptions, process: JobProcess) -> None:
    """Runs while the process is idle, so that no caller waits for imports or for certificates to be parsed."""

    async def load_certificates() -> None:
        async with http_context.open():
            pass

    asyncio.run(load_certificates())
    if options.oracle:
        from kame_agent.oracle.tandem import preload

        preload(options.oracle)
    # LiveKit frees an audio stream when its sender leaves, and then warns when we close it, on every call.
    logging.getLogger("livekit").addFilter(lambda record: "drop unknown FFI handle" not in record.getMessage())


async def start_job(
    engine: SlotSource, options: CallOptions, phone: PhoneOptions, allow_hints: bool, job: JobContext
) -> None:
    """The entry point. It returns at once, because LiveKit waits 15 s for one before it shuts a job down."""
    commands = Commands(job.room, allow_hints)
    await job.connect(auto_subscribe=AutoSubscribe.AUDIO_ONLY)
    commands.offer_rpc()
    visit = job.proc.userdata[Visit] = asyncio.create_task(Visit(job, engine, options, phone, commands).run())

    def leave_if_alone(departed: rtc.RemoteParticipant) -> None:
        if is_person(departed) and not people(job.room):
            visit.cancel()

    job.room.on("participant_disconnected", leave_if_alone)
    job.room.on("disconnected", lambda _: visit.cancel())
    visit.add_done_callback(lambda _: job.shutdown("the call is over"))
    # When the worker is killed, no public hook runs; but these tasks are cancelled and awaited, still in the room.
    job._track_pending_task(visit, name="the call")


async def end_job(job: JobContext) -> None:
    """For `on_session_end`, which unlike a shutdown callback runs while phones can still be spoken to."""
    if visit := job.proc.userdata.get(Visit):
        await cancel_and_wait(visit)
