"""The agent's stay in one room, from the first person's arrival until it has seen everybody off."""

import asyncio
import logging
from contextlib import AsyncExitStack

from livekit import rtc
from livekit.agents import JobContext
from livekit.agents.job import DEFAULT_PARTICIPANT_KINDS
from livekit.agents.utils.aio import cancel_and_wait

from kame_agent.call import Call, CallOptions
from kame_agent.phone.apology import apologise
from kame_agent.phone.attendant import Attendant
from kame_agent.phone.line import NUMBER_ATTRIBUTE, Line, is_phone
from kame_agent.phone.options import PhoneOptions
from kame_agent.room_attributes import ERROR_ATTRIBUTE, SLOT_ATTRIBUTE
from kame_agent.transports.livekit import RoomTransport
from kame_agent.transports.livekit.audio import Voice
from kame_agent.worker.commands import Commands
from kame_agent.worker.metadata import with_metadata
from kame_engine.client import SlotSource
from kame_engine.errors import CallError

log = logging.getLogger(__name__)

LINGER_SECONDS = 1
"""Clients drop a participant's last attributes if its leaving reaches them in the same update."""
DIAL_SECONDS = 30
"""How long a slot is held for an outbound call that nobody dials."""
LEAD_SECONDS = 0.3
"""A phone's audio starts a little after its line is reported active."""


def is_person(participant: rtc.RemoteParticipant) -> bool:
    return participant.kind in DEFAULT_PARTICIPANT_KINDS


def people(room: rtc.Room) -> list[rtc.RemoteParticipant]:
    return [participant for participant in room.remote_participants.values() if is_person(participant)]


class Visit:
    def __init__(
        self, job: JobContext, engine: SlotSource, options: CallOptions, phone: PhoneOptions, commands: Commands
    ) -> None:
        self._job = job
        self._room = job.room
        self._engine = engine
        self._options, self._outbound_to = with_metadata(options, job.job.metadata)
        self._phone = phone
        self._commands = commands
        self._stay = AsyncExitStack()
        self._voice: Voice | None = None

    async def run(self) -> None:
        """When cancelled with people still there, it sees them off first."""
        async with self._stay, AsyncExitStack() as slot:
            try:
                await self._converse(slot)
            except (Exception, asyncio.CancelledError) as error:
                if code := self._explain(error):
                    # It starts now, since giving the slot back can wait for a slow tool.
                    leaving = asyncio.create_task(self._give_up(code))
                    try:
                        await slot.aclose()
                    finally:
                        await leaving

    async def _converse(self, slot: AsyncExitStack) -> None:
        attendant = Attendant(self._phone)
        if self._outbound_to:
            options = attendant.equip(self._options, self._outbound_to, outbound=True)
            call = await slot.enter_async_context(Call.open(self._engine, options))
            first = await self._wait_for_dialling()
        else:
            # A room can exist long before anyone joins it, and holds no slot until then.
            first, options = await self._job.wait_for_participant(), self._options
            if is_phone(first):
                options = attendant.equip(options, first.attributes.get(NUMBER_ATTRIBUTE, ""), outbound=False)
            call = await slot.enter_async_context(Call.open(self._engine, options))
        line = Line(self._room, first, self._phone.access) if is_phone(first) else None
        voice = await self._pick_up(line)
        transport = await slot.enter_async_context(RoomTransport.open(self._room, voice))
        log.info("Call %s began in room %r", call.id, self._job.job.room.name)
        slot.callback(log.info, "Call %s ended", call.id)
        self._commands.direct_to(call)
        tasks = [asyncio.create_task(call.run(transport))]
        if line:
            tasks.append(asyncio.create_task(attendant.attend(call, line)))
        try:
            for finished in asyncio.as_completed(tasks):
                await finished
                if not any(person is not first for person in people(self._room)):
                    return
        finally:
            await cancel_and_wait(*tasks)

    async def _wait_for_dialling(self) -> rtc.RemoteParticipant:
        await self._room.local_participant.set_attributes({SLOT_ATTRIBUTE: "held"})
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                return await self._job.wait_for_participant(kind=rtc.ParticipantKind.PARTICIPANT_KIND_SIP)
        except TimeoutError:
            raise CallError("unanswered", f"No phone was dialled within {DIAL_SECONDS} s.") from None

    async def _pick_up(self, line: Line | None) -> Voice:
        """Publish the agent's track, which is what answers a phone, and wait until it can be heard."""
        if not self._voice:
            self._voice = await self._stay.enter_async_context(Voice.publish(self._room))
            if line:
                await line.wait_until_active()
            await self._voice.wait_for_listener()
            await asyncio.sleep(LEAD_SECONDS if line else 0)
        return self._voice

    def _explain(self, error: BaseException) -> str | None:
        """Log why the call is over, and return the code for those who must be told."""
        room = self._job.job.room.name
        if not self._room.isconnected():
            return None
        if isinstance(error, asyncio.CancelledError):
            return "stopped" if people(self._room) else None
        if isinstance(error, CallError):
            log.warning("Leaving room %r: %s", room, error)
            return error.code
        log.error("The call in room %r failed", room, exc_info=error)
        return "failed"

    async def _give_up(self, code: str) -> None:
        phones = [Line(self._room, each, self._phone.access) for each in people(self._room) if is_phone(each)]
        await asyncio.gather(self._tell_clients(code), self._see_off(phones, code))

    async def _tell_clients(self, code: str) -> None:
        await self._room.local_participant.set_attributes({ERROR_ATTRIBUTE: code})
        await asyncio.sleep(LINGER_SECONDS)

    async def _see_off(self, lines: list[Line], code: str) -> None:
        """Phones would otherwise be left ringing, or in silence. One that we are still dialling just stops."""
        try:
            if callers := [line for line in lines if line.is_active or not (self._outbound_to or self._voice)]:
                await apologise(code, callers, await self._pick_up(callers[0]), self._phone)
        except CallError as error:
            log.warning("%s", error)
        finally:
            await asyncio.gather(*(line.hang_up() for line in lines))
