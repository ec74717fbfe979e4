"""A phone on Twilio, as a call's line. It outlasts its streams, since a transfer ends one."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress

from kame_agent.call.outcomes import Outcome, unanswered
from kame_agent.conversation.phone_numbers import as_number, is_in_use
from kame_agent.conversation.phone_options import PhoneOptions
from kame_agent.host import DialRequest, Phone
from kame_agent.host.line import Invitation
from kame_agent.lines.twilio.account import TAKEN, Account
from kame_agent.lines.twilio.stream import Stream
from kame_agent.phone.line import TRANSFER_SECONDS, Brief
from kame_engine.errors import CallError, ErrorCode
from kame_engine.frames import Samples

log = logging.getLogger(__name__)

STREAM_SECONDS = 15
"""How long Twilio gets to open a stream that it has been asked for."""
REJECT, BUSY = "<Reject/>", '<Reject reason="busy"/>'
BRIEF_SECONDS = 75
"""Enough for the longest brief, and the wait for its key."""
_NO_NEWS = "unknown"
_NOT_ANSWERED = {"busy": Outcome.BUSY, "no-answer": Outcome.NO_ANSWER}


class TwilioLine(Phone):
    def __init__(self, account: Account, call_sid: str | None = None, order: DialRequest | None = None) -> None:
        """It is for the call `call_sid`, which has come in, or else for the one that `order` asks for."""
        self.id = secrets.token_hex(12)
        self.call_sid = call_sid
        self.token: str | None = None
        """What the next stream must show. Each opens one."""
        self.twiml: asyncio.Future[object] = asyncio.get_running_loop().create_future()
        """The answer to the webhook of a call that has come in."""
        self._order = order
        self._dialling: asyncio.Task[tuple[str, float]] | None = None
        self._options: PhoneOptions | None = None
        self._caller_id: str | None = None
        """Twilio refuses a transfer in the name of a caller who has no real number, so ours then stands in."""
        self._brief: Brief | None = None
        self._is_handed_over = False
        self._reopening: asyncio.Task[None] | None = None
        self._account = account
        self._stream: Stream | None = None
        self._news: asyncio.Queue[Stream | str] = asyncio.Queue(8)

    @property
    def is_connected(self) -> bool:
        return bool(self._reopening) or (self._stream is not None and not self._stream.closed.is_set())

    @property
    def is_briefing(self) -> bool:
        return self._brief is not None

    async def serve(self, stream: Stream) -> None:
        """Take a stream that has shown the token, and return when it has ended."""
        self.token, self._stream = None, stream
        self.tell(stream)
        await stream.listen(self.key_arrived)

    def tell(self, news: Stream | str) -> None:
        """Take a new stream, or a status of Twilio's that says that none will come."""
        with suppress(asyncio.QueueFull):
            self._news.put_nowait(news)

    def connecting(self, keys: str = "") -> object:
        """The TwiML that opens the next stream."""
        self.token = self.token or secrets.token_urlsafe(24)
        return self._account.connecting(self.token, self._options, self._caller_id, keys)

    def briefing(self) -> object:
        assert self._brief and self._options
        return self._account.briefing(self._brief.text, self._options.language, self.id)

    async def connect(self, session: Invitation) -> None:
        self._options, origin = session.options.phone, session.options.origin
        if self._order:
            await self._ring(
                self._order, as_number(self._order.trunk or "") or next(iter(session.options.numbers), None)
            )
            return
        numbers = (origin.caller, origin.dialled, *session.options.numbers)
        self._caller_id = next((each for each in numbers if each and is_in_use(each)), None)
        self.twiml.set_result(self.connecting())
        if status := await self._wait_for_stream():
            reason = await self._account.why_no_stream()
            raise CallError(ErrorCode.UNANSWERED, f"Twilio opened no stream ({status}). {reason}")

    async def frames(self) -> AsyncIterator[Samples]:
        stream = None
        while self._stream and self._stream is not stream:
            stream = self._stream
            async for frame in stream.intake.frames():
                yield frame
            if self._reopening:
                await asyncio.wait([self._reopening])

    async def play(self, frame: Samples) -> None:
        if self._stream and self.is_connected:
            await self._stream.play(frame)

    async def recite(self, audio: Samples) -> None:
        if self._stream and self.is_connected:
            await self._stream.recite(audio)

    async def flush(self) -> None:
        if self._stream:
            await self._stream.flush()

    async def send_keys(self, keys: str) -> None:
        """A stream can't carry keys to the phone, so Twilio presses them between this stream and another."""

        async def reopen() -> None:
            left = self._stream
            try:
                await self._account.redirect(str(self.call_sid), self.connecting(keys))
                await self._wait_for_stream(len(keys))
                if left:
                    await left.close()
            finally:
                self._reopening = self.token = None

        await self.flush()
        if not self._reopening:
            self._reopening = asyncio.create_task(reopen())
        await asyncio.shield(self._reopening)

    async def transfer(self, address: str, brief: Brief | None = None) -> bool:
        """The stream ends meanwhile. If nobody takes the call, Twilio opens another."""
        left, self._brief = self._stream, brief
        try:
            caller_id = self._caller_id or await self._account.only_number()
            await self._account.transfer(str(self.call_sid), address, caller_id, bool(brief), self.id)
        except CallError as error:
            log.warning("The transfer to %s failed. %s", address, error)
            return False
        if await self._wait_for_stream(TRANSFER_SECONDS + BRIEF_SECONDS * bool(brief)) == TAKEN:
            log.info("The call was transferred to %s", address)
            self._is_handed_over = True
            return True
        log.warning("The transfer to %s failed, since nobody took it.", address)
        if left:
            await left.close()
        return False

    async def hang_up(self) -> None:
        is_ours, self.token = self.is_connected and not self._is_handed_over, None
        if is_ours and self._account.has_api and (self._reopening or (self._options and self._options.fallback)):
            try:  # Only closing the stream would send the caller on to the fallback.
                await self._account.end(str(self.call_sid))
            except CallError as error:
                log.warning("Hanging up failed. %s", error)
        if self._reopening:
            self._reopening.cancel()
            self._reopening = None
        if self._stream:
            await self._stream.close()

    async def close(self, reason: CallError | None) -> None:
        if not self.twiml.done():
            is_refused = reason and reason.code in (ErrorCode.REFUSED, ErrorCode.BAD_REQUEST)
            self.twiml.set_result(REJECT if is_refused else BUSY)
        await self.hang_up()
        if self._dialling and not self._stream:
            with suppress(CallError):
                await self._account.end((await self._dialling)[0])

    async def _ring(self, order: DialRequest, own_number: str | None) -> None:
        self._caller_id = own_number or await self._account.only_number()
        self._dialling = asyncio.create_task(
            self._account.dial(order.number, self._caller_id, order.ring_seconds, self.connecting(), self.id)
        )
        self.call_sid, queued_seconds = await asyncio.shield(self._dialling)
        if not (status := await self._wait_for_stream(queued_seconds + order.ring_seconds)):
            return
        if status != _NO_NEWS:
            self._dialling = None
        if status in _NOT_ANSWERED:
            raise unanswered(_NOT_ANSWERED[status], order.number)
        was_answered = status in ("completed", _NO_NEWS)
        remedy = await self._account.why_no_stream() if was_answered else "Check the number, and Twilio's log."
        raise CallError(
            ErrorCode.FAILED, f"The call to {order.number} ended as {status} before its stream began. {remedy}"
        )

    async def _wait_for_stream(self, ring_seconds: float = 0) -> str | None:
        """Return None once a stream has begun, or else the status that says why none did."""
        try:
            async with asyncio.timeout(ring_seconds + STREAM_SECONDS):
                return news if isinstance(news := await self._news.get(), str) else None
        except TimeoutError:
            return _NO_NEWS
