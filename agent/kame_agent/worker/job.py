"""One room's call, from dispatch to leaving. It runs in a process of its own."""

import asyncio
import logging
from contextlib import suppress

from livekit import api, rtc
from livekit.agents import AutoSubscribe, JobContext, JobProcess
from livekit.agents.job import DEFAULT_PARTICIPANT_KINDS
from livekit.agents.utils import http_context
from livekit.agents.utils.aio import cancel_and_wait

from kame_agent.call import Call, CallOptions
from kame_agent.transports.livekit import RoomTransport
from kame_agent.worker.commands import Commands
from kame_agent.worker.metadata import with_metadata
from kame_engine.client import EngineClient
from kame_engine.errors import CallError

log = logging.getLogger(__name__)

ERROR_ATTRIBUTE = "kame.error"
LINGER_SECONDS = 1
"""Clients drop a participant's last attributes if its leaving reaches them in the same update."""


def prepare_process(options: CallOptions, process: JobProcess) -> None:
    """Runs while the process is idle, so that no caller waits for imports or for certificates to be parsed."""

    async def load_certificates() -> None:
        async with http_context.open():
            pass

    asyncio.run(load_certificates())
    if options.oracle:
        options.oracle.preload()
    # LiveKit frees an audio stream when its sender leaves, and then warns when we close it, on every call.
    logging.getLogger("livekit").addFilter(lambda record: "drop unknown FFI handle" not in record.getMessage())


async def start_job(engine: EngineClient, options: CallOptions, allow_hints: bool, job: JobContext) -> None:
    """The entry point. It returns at once, because LiveKit waits 15 s for one before it shuts a job down."""
    commands = Commands(job.room, allow_hints)
    await job.connect(auto_subscribe=AutoSubscribe.AUDIO_ONLY)
    commands.offer_rpc()
    attending = asyncio.create_task(_attend(job, engine, with_metadata(options, job.job.metadata), commands))

    def leave_if_alone(departed: rtc.RemoteParticipant) -> None:
        if _is_person(departed) and not _people(job.room):
            attending.cancel()

    job.room.on("participant_disconnected", leave_if_alone)
    job.room.on("disconnected", lambda _: attending.cancel())
    job.add_shutdown_callback(lambda: cancel_and_wait(attending))
    attending.add_done_callback(lambda _: job.shutdown("the call is over"))


async def _attend(job: JobContext, engine: EngineClient, options: CallOptions, commands: Commands) -> None:
    room = job.job.room.name
    try:
        # A room can exist long before anyone joins it, and holds no slot until then.
        await job.wait_for_participant()
        async with Call.open(engine, options) as call, RoomTransport.open(job.room) as transport:
            log.info("Call %s began in room %r", call.id, room)
            commands.direct_to(call)
            try:
                await call.run(transport)
            finally:
                log.info("Call %s ended", call.id)
    except CallError as error:
        log.warning("Leaving room %r: %s", room, error)
        await _give_up(job, error.code)
    except Exception:
        if job.room.isconnected():
            log.exception("The call in room %r failed", room)
            await _give_up(job, "failed")


async def _give_up(job: JobContext, code: str) -> None:
    """Say why, and hang up on phones, which would otherwise be left ringing or in silence."""
    await job.room.local_participant.set_attributes({ERROR_ATTRIBUTE: code})
    await asyncio.sleep(LINGER_SECONDS)
    phones = [each for each in _people(job.room) if each.kind == rtc.ParticipantKind.PARTICIPANT_KIND_SIP]
    for phone in phones:
        with suppress(api.TwirpError):  # It has hung up already.
            await job.api.room.remove_participant(
                api.RoomParticipantIdentity(room=job.room.name, identity=phone.identity)
            )


def _is_person(participant: rtc.RemoteParticipant) -> bool:
    return participant.kind in DEFAULT_PARTICIPANT_KINDS


def _people(room: rtc.Room) -> list[rtc.RemoteParticipant]:
    return [participant for participant in room.remote_participants.values() if _is_person(participant)]
