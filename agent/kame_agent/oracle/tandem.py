"""One call's oracle: it joins the recogniser and the LLM to the speaker's hints."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from livekit.agents import llm, stt, utils

from kame_agent.events import Draft, Event, ProviderFault, ToolCall, TranscriptUpdate
from kame_agent.local.client import LocalLLM
from kame_agent.oracle.drafter import Answer, Drafter
from kame_agent.oracle.faults import Faults, ProviderName
from kame_agent.oracle.feed import HintFeed
from kame_agent.oracle.history import History
from kame_agent.oracle.listener import Listener, Turn
from kame_agent.oracle.prompt import Prompt
from kame_agent.oracle.providers import build_llm, build_stt, plugin, without_stalling
from kame_agent.oracle.toolbox import Status, Toolbox
from kame_agent.oracle_config import OracleConfig, Provider, Usage
from kame_agent.tools import load_tools
from kame_agent.transcript import new_segment_id
from kame_engine.frames import FRAME_SECONDS, Samples, silence
from kame_engine.protocol import Capabilities, Hint, HintUsed

DUPLEX_PARTIAL_SECONDS = 0.5
CASCADE_PARTIAL_SECONDS = 1.0
"""A cascade never speaks an answer to a partial, so it leaves more of the cores to the end of the turn."""
SECOND_THOUGHTS_SECONDS = 2.0
"""How long the caller must have been silent before a tool that asks for no confirmation changes anything."""
CLOCK_SECONDS = 60
UNPROMPTED = "…"
"""The text of a turn that nobody took. It has no words, so it can't be a yes."""
APOLOGY = "Sorry, I can't answer right now."


def preload(config: OracleConfig) -> None:
    """Import what a call will need, which takes seconds. Plugins need this to be on the main thread."""
    for provider in (config.stt, config.llm):
        if isinstance(provider, Provider) and provider.kind != "local":
            plugin(provider.kind)
    load_tools(config.tools, config.language)


@dataclass(frozen=True)
class CallSide:
    """What the oracle has of its call."""

    speaker: Capabilities
    instructions: str | None
    facts: tuple[str, ...]
    usage: Usage
    now: Callable[[], float]
    emit: Callable[[Event], None]
    say: Callable[[str], Awaitable[None]] | None
    """Speaks exact words, if there is a voice for them."""


class Tandem:
    """A duplex model gets every winning draft at once. A cascade gets only one that answers a whole turn."""

    def __init__(self, config: OracleConfig, recogniser: stt.STT | None, model: llm.LLM | None, call: CallSide) -> None:
        self._config = config
        self._model = model
        self._duplex = duplex = call.speaker.kind != "cascade"
        self._prompt = Prompt(config, duplex, call.instructions, call.facts)
        self._now = call.now
        self._emit = call.emit
        self._say_exactly = call.say if duplex else None
        self._reading: tuple[Answer, asyncio.Task[None]] | None = None
        self._language = config.language.partition("-")[0]
        self.history = History(config.history_chars)
        self.toolbox = Toolbox(self.history, self._language, self._tell_tool)
        self.toolbox.equip(list(load_tools(config.tools).values()))
        self._feed = HintFeed()
        self._released: str | None = None
        self._overruled: str | None = None
        self._audible: str | None = None
        self._typed: str | None = None
        self._request: tuple[str, str] | None = None
        self._shown: tuple[str, str, bool] | None = None
        self._published: tuple[str, str, bool] | None = None
        self._idle = asyncio.Event()
        self._listener = self._drafter = None
        if recogniser:
            interval = DUPLEX_PARTIAL_SECONDS if duplex else CASCADE_PARTIAL_SECONDS
            self._listener = Listener(recogniser, self._faults("stt"), self._language, interval, self._heard)
        if model:
            self._drafter = Drafter(
                model,
                self._faults("llm"),
                self.toolbox,
                call.usage,
                context=self._context,
                may_act=self._may_act,
                eager=duplex,
                apology=APOLOGY if not duplex and self._language == "en" else "",
            )

    @classmethod
    @asynccontextmanager
    async def open(cls, config: OracleConfig, call: CallSide) -> AsyncIterator["Tandem"]:
        """Providers given by name are built and closed here; those given as objects stay their owner's."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(utils.http_context.open())
            recogniser, model = config.stt, config.llm if call.speaker.oracle else None
            if isinstance(recogniser, Provider):
                recogniser = await without_stalling(build_stt, recogniser, config.language)
                await stack.enter_async_context(recogniser)
            if isinstance(model, Provider):
                model = await stack.enter_async_context(await without_stalling(build_llm, model))
            tandem = cls(config, recogniser, model, call)
            stack.callback(tandem._stop_reading)
            stack.push_async_callback(tandem.toolbox.aclose)
            if tandem._listener:
                stack.push_async_callback(tandem._listener.aclose)
            yield tandem

    @property
    def can_answer(self) -> bool:
        return self._drafter is not None

    @property
    def busy(self) -> bool:
        return self.hearing or self._answering or (not self._duplex and self._feed.active)

    @property
    def has_more_to_say(self) -> bool:
        return self._answering or self._feed.active

    @property
    def caller_speaking(self) -> bool | None:
        """In the last frame; unknown without a recogniser."""
        return self._listener.speaking if self._listener else None

    @property
    def thinking(self) -> bool:
        unspoken = not self._duplex and self._feed.active and self._audible != self._feed.id
        return not self.hearing and (self._answering or unspoken)

    @property
    def hearing(self) -> bool:
        return self._listener is not None and self._listener.hearing

    @property
    def _system(self) -> str:
        return self._prompt.system(tools=bool(self.toolbox.tools))

    @property
    def _answering(self) -> bool:
        if not (drafter := self._drafter):
            return False
        winner = drafter.winner
        unoffered = (
            winner and winner.text and winner.fits(drafter.turn) and winner.id not in (self._feed.id, self._overruled)
        )
        return drafter.busy or bool(unoffered)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self._listener, self._drafter):
                if part:
                    tasks.create_task(part.run())
            if self._model:
                self._model.prewarm()
            if not self._feed.active:
                self._idle.set()
            while isinstance(self._model, LocalLLM) and await self._idle.wait():
                self._idle.clear()
                if not self.busy:
                    self._prompt.set_clock()
                    await self._model.prime(self.history.to_continue(self._system), self.toolbox.tools)

    async def hear(self, frame: Samples, muted: bool = False) -> Hint | None:
        """Take the caller's next frame, and return what the speaker should be told ahead of it, unless it is muted."""
        if self._listener:
            await self._listener.hear(frame)
        if self._drafter:
            self._drafter.wake()
            self._follow(self._drafter)
        if self._duplex:
            return None if muted else self._feed.take(hold=False)
        return self._feed.take(hold=muted or self._must_hold())

    def typed(self, update: TranscriptUpdate) -> None:
        self._typed = update.segment_id
        self._take_turn(Turn(update.segment_id, update.text, "final", update.start, update.end))

    def reply(self, instructions: str = "", to: tuple[str, str] | None = None) -> None:
        """Answer now: the caller's turn `to` (its id and text), or else the conversation as it stands."""
        self._typed, text = to or (new_segment_id(), UNPROMPTED)
        self._request = (self._typed, instructions)
        self._take_turn(Turn(self._typed, text, "final", self._now(), self._now()))

    def instruct(self, instructions: str | None, facts: Sequence[str]) -> None:
        self._prompt.instructions, self._prompt.facts = instructions, tuple(facts)

    def equip(self, tools: Sequence[llm.Tool]) -> None:
        self.toolbox.equip(tools)

    def say(self, hint: Hint) -> None:
        """Put `hint` in the place of the present draft. One that still waits for its tool is spoken afterwards."""
        if self._drafter and self._drafter.winner and self._drafter.winner.text:
            self._overruled = self._drafter.winner.id
        self._feed.offer(hint)
        self._released = hint.id

    def spoke(self, text: str) -> None:
        """Take each frame's text, empty or not."""
        self.history.agent(text)
        if text:
            self._audible = self._feed.id

    def used(self, used: HintUsed) -> None:
        self._feed.note(used)
        if used.complete:
            self.toolbox.read_out(used.id)
            if not self._duplex:
                self.history.agent("")  # Its last word is whole, with or without a stop.
            self._idle.set()

    async def finish(self, patiently: bool) -> None:
        """The audio is over. A recording waits for its last words; a caller who hung up does not."""
        self._drafter = None
        if self._listener:
            while patiently and self._listener.hearing:
                await self._listener.hear(silence())
                await asyncio.sleep(FRAME_SECONDS)
            self._listener.finish()

    def _heard(self, turn: Turn) -> None:
        if (state := (turn.id, turn.text, turn.final)) != self._published:
            self._published = state
            self._emit(TranscriptUpdate("user", turn.id, turn.text, turn.final, turn.start, turn.end))
        self._take_turn(turn)

    def _take_turn(self, turn: Turn) -> None:
        drafter = self._drafter
        is_new = not (drafter and drafter.turn and drafter.turn.id == turn.id)
        if is_new and self._prompt.clock_age > CLOCK_SECONDS:
            self._prompt.set_clock()
        if turn.text != UNPROMPTED:
            self.history.user(turn.id, turn.text)
        if drafter:
            drafter.consider(turn)
        answered = drafter and drafter.winner and drafter.winner.id == self._feed.id and drafter.winner.fits(turn)
        if not self._duplex and turn.final and not answered and (turn.text or self._released != self._feed.id):
            self._feed.withdraw()

    def _context(self) -> llm.ChatContext:
        turn = self._drafter.turn if self._drafter else None
        whole = turn is not None and turn.text == UNPROMPTED
        context = (self.history.to_continue if whole else self.history.to_answer)(self._system)
        self._prompt.tell_time(context)
        if turn and self._request and self._request[0] == turn.id and self._request[1]:
            context.items.append(llm.ChatMessage(role="system", content=[self._request[1]]))
        return context

    def _follow(self, drafter: Drafter) -> None:
        if not (answer := drafter.winner):
            return
        if answer.text and (state := (answer.id, answer.text, answer.done)) != self._shown:
            self._shown = state
            self._emit(Draft(answer.id, answer.turn.text, answer.text, answer.done, self._now()))
        whole_turn = drafter.turn if answer.fits(drafter.turn) else None
        if self._reading and self._reading[0] is not answer:
            self._stop_reading()
        if answer.id == self._overruled:
            return
        if answer.read_back and self._say_exactly:
            self._overruled = answer.id
            self._feed.withdraw()
            self._reading = answer, asyncio.create_task(self._read_back(answer, self._say_exactly))
            return
        if self._duplex or answer.id == self._feed.id or (whole_turn and whole_turn.stage != "partial"):
            if answer.text or answer.done:
                self._feed.offer(Hint(answer.id, answer.text, answer.done))
            if whole_turn and whole_turn.final and answer.id == self._feed.id:
                self._released = answer.id

    async def _read_back(self, answer: Answer, say: Callable[[str], Awaitable[None]]) -> None:
        await say(answer.read_back)
        self.toolbox.read_out(answer.id)

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading[1].cancel()
        self._reading = None

    def _must_hold(self) -> bool:
        if self._released != self._feed.id:
            return True
        # Any sound delays the start of an answer, but only a voice stops one.
        started = self._audible == self._feed.id
        return self._listener is not None and (self._listener.cutting_in if started else self._listener.hearing)

    def _may_act(self) -> bool:
        typed = self._drafter and self._drafter.turn and self._drafter.turn.id == self._typed
        return bool(typed) or not self._listener or self._listener.quiet_seconds >= SECOND_THOUGHTS_SECONDS

    def _faults(self, name: ProviderName) -> Faults:
        def tell(message: str, retry_in: float | None) -> None:
            self._emit(ProviderFault(name, message, retry_in, self._now()))

        return Faults(name, self._config.timeout, tell)

    def _tell_tool(self, call: llm.FunctionCall, status: Status, result: str | None) -> None:
        self._emit(ToolCall(call.call_id, call.name, call.arguments, status, result, self._now()))
