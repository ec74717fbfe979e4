"""One call's recogniser, LLM and tools. They give the dialogue its events, and do what it asks of them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from livekit import local_inference
from livekit.agents import llm, stt, utils

from kame_agent.conversation.call_context import CallContext
from kame_agent.conversation.events import Draft, Event, ProviderFault, ToolCall, TranscriptUpdate
from kame_agent.conversation.oracle_config import OracleConfig, Provider, Usage
from kame_agent.conversation.questions import last_words
from kame_agent.conversation.transcript import new_segment_id
from kame_agent.dialogue import actions, events
from kame_agent.dialogue.events import Caller, Turn
from kame_agent.dialogue.traits import Traits
from kame_agent.local.client import LocalLLM
from kame_agent.oracle.drafter import Answer, Drafter
from kame_agent.oracle.faults import Faults, ProviderName
from kame_agent.oracle.history import History
from kame_agent.oracle.listener import Listener
from kame_agent.oracle.prompt import Prompt
from kame_agent.oracle.providers import build_llm, build_stt, without_stalling
from kame_agent.oracle.role import Role
from kame_agent.oracle.small_llm import SmallLLM
from kame_agent.oracle.toolbox import Request, Status, Toolbox
from kame_agent.system.plugins import plugin
from kame_agent.tools import Tool, mcp
from kame_agent.tools.loading import load_tools
from kame_engine.frames import FRAME_SECONDS, Samples, silence

DUPLEX_PARTIAL_SECONDS = 0.5
CASCADE_PARTIAL_SECONDS = 2.0
"""A cascade never speaks an answer to a partial, so it leaves more of the cores to the end of the turn."""
CLOCK_SECONDS = 60
UNPROMPTED = "…"
"""The text of a turn that nobody took. It has no words, so it can't be a yes."""
CALLED_OFF = (
    "The caller spoke before the {0}, so it was called off. If they still want the {0}, call its tool again."
    " Otherwise carry on."
)
BROKEN_OFF = (
    "Your answer was cut off, and the caller has heard this much of it: {}\nGo on from there, and repeat nothing."
)

ReadAhead = Callable[[llm.ChatContext, list[llm.Tool]], Awaitable[None]]


def preload(config: OracleConfig) -> None:
    """Import what a call will need, which takes seconds. Plugins need this to be on the main thread."""
    for provider in (config.stt, config.llm):
        if isinstance(provider, Provider) and provider.kind != "local":
            plugin(provider.kind)
    if config.stt:
        local_inference.init_eot()
    if config.mcp:
        mcp.client_module()
    load_tools(config.tools, config.language)


@dataclass(frozen=True)
class OracleHost:
    """What the oracle has of its call."""

    speaker: Traits
    step: Callable[[events.Event], None]
    emit: Callable[[Event], None]
    now: Callable[[], float]
    context: CallContext
    facts: tuple[str, ...]
    usage: Usage
    role: Callable[[], Role]
    """Gives the assistant that has the call by now."""
    redact: Callable[[str], str] = str


class Oracle:
    def __init__(
        self,
        config: OracleConfig,
        recogniser: stt.STT | None,
        model: llm.LLM | None,
        host: OracleHost,
        read_ahead: ReadAhead | None = None,
    ) -> None:
        duplex, language = host.speaker.takes_drafts, config.language.partition("-")[0]
        self.history = History(config.history_chars)
        self.toolbox = Toolbox(self.history, language, self._tell_tool, self._finished)
        self.delegate: Callable[[Turn], None] | None = None
        """Is given each whole turn, in the LLM's place."""
        self._added_tools: Sequence[llm.Tool] = ()
        self.toolbox.redact = host.redact
        self._config = config
        self._model = model
        self._host = host
        self._read_ahead = read_ahead
        self._prompt = Prompt(config, duplex, host.facts)
        self._role_name: str | None = None
        self._tools_by_role: dict[str | None, list[Tool]] = {}
        self._connections = AsyncExitStack()
        self._published: tuple[str, str, bool] | None = None
        self._called_off = ""
        self._decisions: dict[str, asyncio.Future[str]] = {}
        self._idle = asyncio.Event()
        self._listener = self._drafter = None
        if recogniser:
            interval = DUPLEX_PARTIAL_SECONDS if duplex else CASCADE_PARTIAL_SECONDS
            self._listener = Listener(recogniser, self._faults("stt"), language, interval, self._heard, self._missed)
        if model:
            self._drafter = Drafter(
                model,
                self._faults("llm"),
                self.toolbox,
                host.usage,
                context=self._context,
                use_tools=self._use_tools,
                changed=self._drafted,
                eager=duplex,
                language=language,
                request_seconds=config.request_seconds,
                always_apologises=host.speaker.guarded,
            )

    @classmethod
    @asynccontextmanager
    async def open(cls, config: OracleConfig, host: OracleHost) -> AsyncIterator["Oracle"]:
        """Start an oracle. Providers given by name are built and closed here; objects stay their owner's."""
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(utils.http_context.open())
            recogniser, model = config.stt, config.llm if host.speaker.takes_hints else None
            small = None
            if isinstance(recogniser, Provider):
                recogniser = await without_stalling(build_stt, recogniser, config.language, config.keywords)
                await stack.enter_async_context(recogniser)
            if isinstance(model, Provider) and model.kind == "local":
                model = small = SmallLLM(LocalLLM(model), config.language)
            elif isinstance(model, Provider):
                model = await stack.enter_async_context(await without_stalling(build_llm, model))
            oracle = cls(config, recogniser, model, host, small.read_ahead if small else None)
            await stack.enter_async_context(oracle._connections)
            await oracle._take_role(host.role())
            stack.push_async_callback(oracle.toolbox.aclose)
            if oracle._listener:
                stack.push_async_callback(oracle._listener.aclose)
            yield oracle

    @property
    def can_answer(self) -> bool:
        return self._model is not None

    @property
    def caller(self) -> Caller | None:
        """What the caller is doing, or None without a recogniser."""
        return self._listener.caller if self._listener else None

    @property
    def hearing(self) -> bool:
        return self._listener is not None and self._listener.hearing

    @property
    def facts(self) -> tuple[str, ...]:
        return self._prompt.facts

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self._listener, self._drafter):
                if part:
                    tasks.create_task(part.run())
            if self._model:
                self._model.prewarm()
            while self._read_ahead and await self._idle.wait():
                self._idle.clear()
                self._prompt.set_clock()
                await self._read_ahead(self.history.to_continue(self._system()), self.toolbox.tools)

    async def hear(self, frame: Samples, being_answered: bool) -> bool:
        """Take the caller's next frame, and return whether the speaker may hear it: it is not only other people."""
        if not (listener := self._listener):
            return True
        if listener.being_answered and not listener.hearing:
            listener.asked = last_words(self.history.agents_last_words)
        listener.being_answered = being_answered
        await listener.hear(frame)
        return not listener.hears_only_others

    def rest(self) -> None:
        """Take the news that both sides have fallen silent, so that the history is whole."""
        self._idle.set()

    def disregard_sound(self) -> None:
        """Forget what has just been heard, which was the agent's own voice."""
        if self._listener:
            self._listener.disregard_sound()

    def after_speech(self, then: Callable[[], None]) -> None:
        """Call `then` once what the caller has just said has been recognised, which is at once if they were silent."""
        if self._listener:
            self._listener.wind_up(then)
        else:
            then()

    def reply(self, instructions: str = "", to: tuple[str, str] | None = None) -> None:
        """Answer now: the caller's turn `to` (its id and text), or else the conversation as it stands."""
        id, text = to or (new_segment_id(), UNPROMPTED)
        now = self._host.now()
        self._host.step(Turn(id, text, "final", now, now, typed=True, instructions=instructions))

    def instruct(self, instructions: str | None, facts: Sequence[str]) -> None:
        self._host.context.instructions, self._prompt.facts = instructions, tuple(facts)

    def equip(self, tools: Sequence[llm.Tool]) -> None:
        self.toolbox.equip(tools)

    def add_tools(self, tools: Sequence[llm.Tool]) -> None:
        """Offer `tools` beside the assistant's, in the place of those that were added before."""
        self._added_tools, names = tools, {tool.id for tool in tools}
        self.equip([*(tool for tool in self._tools_by_role[self._role_name] if tool.id not in names), *tools])

    def carry_out(self, action: actions.OracleAction) -> None:
        match action:
            case actions.Consider(turn, called_off):
                self._consider(turn, called_off)
            case actions.RunTool(Request() as request):
                self.toolbox.start(request)
            case actions.AwaitYes(Request() as request):
                self.toolbox.put_off(request)
            case actions.Decline(Request() as request):
                self.toolbox.decline(request)
            case actions.Decided(draft_id, read_back):
                if (decision := self._decisions.get(draft_id)) and not decision.done():
                    decision.set_result(read_back)
            case actions.FollowUp() if self.history.has_unread_result:
                self.reply()

    async def finish(self, patiently: bool) -> None:
        """End the caller's audio. A recording waits for its last words; a caller who hung up does not."""
        self._drafter = None
        if self._listener:
            while patiently and self._listener.hearing:
                await self._listener.hear(silence())
                await asyncio.sleep(FRAME_SECONDS)
            self._listener.finish()

    def _heard(self, turn: Turn) -> None:
        if (state := (turn.id, turn.text, turn.final)) != self._published:
            self._published = state
            self._host.emit(TranscriptUpdate("user", turn.id, turn.text, turn.final, turn.start, turn.end))
        if self._drafter or not self._model:  # What was cut off by a hang-up can't be a yes.
            self._host.step(turn)

    def _missed(self) -> None:
        self._host.step(events.Missed())

    def _finished(self, request: Request) -> None:
        self._host.step(events.ToolFinished(request.key))

    def _consider(self, turn: Turn, called_off: str) -> None:
        if self.delegate and turn.text != UNPROMPTED:
            self.history.user(turn.id, turn.text)
            if turn.final and turn.text:
                self.delegate(turn)
            return
        if not (drafter := self._drafter):
            return
        if not (drafter.turn and drafter.turn.id == turn.id):
            self._called_off = ""
            if self._prompt.clock_age > CLOCK_SECONDS:
                self._prompt.set_clock()
        if turn.text != UNPROMPTED:
            self.history.user(turn.id, turn.text)
        self._called_off = called_off or self._called_off
        drafter.consider(turn)

    def _drafted(self, answer: Answer) -> None:
        if (
            text := " ".join(filter(None, [answer.text.rstrip(), answer.read_back]))
            if answer.read_back
            else answer.text
        ):
            self._host.emit(Draft(answer.id, answer.turn.text, text, answer.done, self._host.now()))
        self._host.step(events.Drafted(answer.id, answer.turn, answer.text, answer.done))

    async def _use_tools(self, answer: Answer, requests: list[Request]) -> str:
        """Return once the tools that may run have their results, with the read-back that others need first."""
        id, decision = answer.id, asyncio.get_running_loop().create_future()
        self._decisions[id] = decision
        try:
            self._host.step(events.ToolsWanted(id, answer.turn, tuple(requests)))
            read_back: str = await decision
        finally:
            del self._decisions[id]
        await self.toolbox.results(requests)
        return read_back if self._host.role().name == self._role_name else ""

    async def _take_role(self, role: Role) -> None:
        if role.name not in self._tools_by_role:
            remote = await self._connections.enter_async_context(mcp.connected(role.config.mcp))
            # A small LLM's wrapper calls a built-in tool for it.
            with_built_in = self._config.calls_tools or self._read_ahead is not None
            self._tools_by_role[role.name] = role.tools(self._host.context, remote, with_built_in)
        config = replace(role.config, llm=self._config.llm, language=self._config.language)
        self._role_name, self._prompt = role.name, Prompt(config, self._host.speaker.takes_drafts, self._prompt.facts)
        self.add_tools(self._added_tools)

    def _system(self) -> str:
        return self._prompt.system(self._host.context.instructions, tools=bool(self.toolbox.tools))

    async def _context(self, answer: Answer) -> llm.ChatContext:
        if (role := self._host.role()).name != self._role_name:
            await self._take_role(role)
        system = "\n".join(filter(None, [self._system(), self._called_off and CALLED_OFF.format(self._called_off)]))
        order = "\n".join(filter(None, [answer.turn.instructions, BROKEN_OFF.format(answer.written) * answer.broken]))
        if answer.turn.text == UNPROMPTED:
            return self.history.to_go_on(system, order)
        context = self.history.to_answer(system, answer.said_with, order)
        self._prompt.annotate(context, self.history.callers_turns)
        return context

    def _faults(self, name: ProviderName) -> Faults:
        def tell(message: str, retry_in: float | None) -> None:
            self._host.emit(ProviderFault(name, message, retry_in, self._host.now()))

        return Faults(
            name, self._config.timeout_for(name), tell, self._config.loading_timeout if name == "llm" else None
        )

    def _tell_tool(self, call: llm.FunctionCall, status: Status, result: str | None) -> None:
        shown = "failed" if status == "declined" else status
        self._host.emit(
            ToolCall(call.call_id, call.name, call.arguments, shown, result, self._host.now(), status == "declined")
        )
