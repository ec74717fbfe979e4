"""A phone on our own SIP endpoint, as a call's line."""

import asyncio
import logging
from collections.abc import AsyncIterator

from aiosipua import stringify_uri

from kame_agent.audio.pacer import Intake
from kame_agent.call.outcomes import SIP_OUTCOMES, Outcome, unanswered
from kame_agent.conversation.phone_numbers import as_number
from kame_agent.host import DialRequest, Phone
from kame_agent.host.line import Invitation
from kame_agent.lines.sip.bridge import connect_through_us
from kame_agent.lines.sip.endpoint import Endpoint
from kame_agent.lines.sip.leg import Leg, Refused
from kame_agent.phone.line import TRANSFER_SECONDS, Brief
from kame_engine.errors import CallError, ErrorCode
from kame_engine.frames import Samples

log = logging.getLogger(__name__)

FAR_BUFFER_SECONDS = 0.2
"""A BYE stops what is still in the phone's jitter buffer."""


class SipLine(Phone):
    def __init__(self, endpoint: Endpoint, call: Leg | DialRequest) -> None:
        """It is for a `call` that rings here, or for one to make."""
        self._endpoint = endpoint
        self._order = call if isinstance(call, DialRequest) else None
        self._leg = call if isinstance(call, Leg) else None
        self._own_number: str | None = None
        self._intake = Intake()

    @property
    def is_connected(self) -> bool:
        return bool(self._leg and self._leg.is_answered and not self._leg.ended.is_set())

    @property
    def is_held(self) -> bool:
        return bool(self._leg and self._leg.is_held)

    @property
    def plays_briefs(self) -> bool:
        return True

    async def connect(self, session: Invitation) -> None:
        trunk = self._order and self._order.trunk
        self._own_number = as_number(trunk or "") or next(iter(session.options.numbers), None)
        if self._order:
            self._leg = await self._ring(self._order)
        assert self._leg
        self._leg.rtp.on_audio, self._leg.rtp.on_key = self._hear, self.key_arrived
        await self._leg.answer()
        if not self.is_connected:
            raise ConnectionError("The caller has hung up.")

    async def frames(self) -> AsyncIterator[Samples]:
        async for frame in self._intake.frames():
            if not self.is_connected:
                return
            yield frame

    async def play(self, frame: Samples) -> None:
        if self._leg:
            self._leg.playout.push(frame)

    async def recite(self, audio: Samples) -> None:
        if self._leg:
            await self._leg.recite(audio)
            await self.flush()

    async def send_keys(self, keys: str) -> None:
        if self._leg:
            await asyncio.sleep(max(self._leg.rtp.press(key) for key in keys))

    async def flush(self) -> None:
        if self._leg:
            await self._leg.flush()
            await asyncio.sleep(FAR_BUFFER_SECONDS)

    async def transfer(self, address: str, brief: Brief | None = None) -> bool:
        """The other side is asked to do it. If it won't, or there is a brief, we call out and carry both calls."""
        leg = self._leg
        assert leg
        self._intake.close()
        try:
            if not (brief and brief.audio is not None):
                if brief:
                    log.warning("The transfer goes without its brief, since no voice has read it.")
                try:
                    return await self._refer(leg, address)
                except Refused as refusal:
                    log.info("The caller's side won't transfer (%s), so the call is put through from here.", refusal)
            await connect_through_us(self._endpoint, leg, address, self._own_number, brief)
        except (CallError, Refused) as error:
            log.warning("The transfer to %s failed: %s", address, error)
            return False
        finally:
            self._intake = Intake()
        log.info("The call was put through to %s", address)
        self._leg = None
        return True

    async def hang_up(self) -> None:
        await self.close(None)

    async def close(self, reason: CallError | None) -> None:
        self._intake.close()
        if self._leg:
            is_refused = reason and reason.code in (ErrorCode.REFUSED, ErrorCode.BAD_REQUEST)
            self._leg.hang_up(603 if is_refused else 486)

    async def _refer(self, leg: Leg, address: str) -> bool:
        if not await leg.refer(stringify_uri(self._endpoint.uri_of(address, beside=leg)), TRANSFER_SECONDS):
            raise CallError(Outcome.NO_ANSWER, "Nobody answered.")
        log.info("The call was transferred to %s", address)
        return True

    async def _ring(self, order: DialRequest) -> Leg:
        try:
            async with asyncio.timeout(order.ring_seconds):
                return await self._endpoint.dial(order.number, self._own_number)
        except TimeoutError:
            raise unanswered(Outcome.NO_ANSWER, order.number) from None
        except Refused as refusal:
            if outcome := SIP_OUTCOMES.get(refusal.status or 0):
                raise unanswered(outcome, order.number) from None
            remedy = "KAME_SIP_PASSWORD" if refusal.status in (401, 403, 407) else "the address, and the PBX's log"
            raise CallError(
                ErrorCode.FAILED, f"The call to {order.number} failed: {refusal}. Check {remedy}."
            ) from None

    def _hear(self, audio: Samples) -> None:
        if not self.is_held:  # Or the model would answer the music.
            self._intake.push(audio)
