"""Asks the LLM again as a turn grows, and decides whose answer counts."""

import asyncio
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from livekit.agents import NOT_GIVEN, APIConnectionError, llm

from kame_agent.oracle.faults import Faults
from kame_agent.oracle.listener import Turn
from kame_agent.oracle.toolbox import Request, Toolbox
from kame_agent.oracle_config import Usage
from kame_agent.telemetry import observe

NEW_WORDS = 2
MAX_WAITING = 3
"""Requests that have not yet produced a word."""
REQUEST_SECONDS = 0.5
REQUEST_BURST = 4
MAX_ANSWER_CHARS = 1_000
MAX_TOOL_ROUNDS = 4
MAX_CALLS_A_ROUND = 8
CHARS_PER_TOKEN = 4
_UNSPEAKABLE = str.maketrans("\n\r\t", "   ", "*#`")


@dataclass(eq=False)
class Answer:
    turn: Turn
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    text: str = ""
    done: bool = False
    read_back: str = ""
    """The end of `text`, which must be said exactly."""
    asked_at: float = field(default_factory=time.monotonic)

    def fits(self, turn: Turn | None) -> bool:
        return turn is not None and (turn.id, turn.words) == (self.turn.id, self.turn.words)


class Drafter:
    """Requests overlap. The newest to produce a word is the `winner`, and only then are older ones cancelled."""

    def __init__(
        self,
        model: llm.LLM,
        faults: Faults,
        toolbox: Toolbox,
        usage: Usage,
        context: Callable[[], llm.ChatContext],
        may_act: Callable[[], bool],
        eager: bool,
        apology: str = "",
    ) -> None:
        """`may_act` says that the caller is unlikely to correct their turn; `eager`, that stale answers are of use."""
        self.turn: Turn | None = None
        self.winner: Answer | None = None
        self._model = model
        self._faults = faults
        self._toolbox = toolbox
        self._usage = usage
        self._context = context
        self._may_act = may_act
        self._eager = eager
        self._apology = apology
        self._running: dict[Answer, asyncio.Task[None]] = {}
        self._latest: Answer | None = None
        self._before: tuple[Turn | None, Answer | None] = (None, None)
        self._failures = 0
        self._changed = asyncio.Event()
        self._paid_until = 0.0
        self._reports_usage = type(model).__module__.startswith("livekit.plugins.")

    @property
    def busy(self) -> bool:
        """Whether the last turn still awaits its answer."""
        return self._is_due() or any(answer.fits(self.turn) for answer in self._running)

    def consider(self, turn: Turn) -> None:
        if not self.turn or self.turn.id != turn.id:
            if self._latest and self._latest.done and self.turn and self.turn.final:
                self._toolbox.forget()
            self._before, self._failures = (self.turn, self._latest), 0
        if turn.text:
            self.turn = turn
            if turn.final and turn.words:
                self._toolbox.note_final(turn)
        else:  # Withdrawn: back to the turn before it, which is asked again if its answer was cut short.
            self._cancel(lambda answer: answer.turn.id == turn.id)
            self.turn, answer = self._before
            self._latest = answer if answer and (answer.done or answer in self._running) else None
        if not self._eager and turn.stage != "partial":
            self._cancel(lambda answer: not answer.fits(self.turn))
        self.wake()

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._until(self._can_start)
                await self._wait_for_leave()
                if self.turn and self._can_start():
                    if len(waiting := self._waiting()) >= MAX_WAITING:
                        self._cancel(lambda answer: answer is waiting[-1])  # The oldest is the closest to a word.
                    self._latest = answer = Answer(self.turn)
                    self._pay()
                    self._running[answer] = tasks.create_task(self._draft(answer))

    def _is_due(self) -> bool:
        turn, latest = self.turn, self._latest
        if not turn or (latest and latest.fits(turn)):
            return False
        asked = len(latest.turn.words) if latest and latest.turn.id == turn.id else 0
        return turn.stage != "partial" or len(turn.words) - asked >= NEW_WORDS

    def _can_start(self) -> bool:
        urgent = self.turn is not None and self.turn.stage != "partial"
        return self._is_due() and (urgent or len(self._waiting()) < MAX_WAITING)

    def _waiting(self) -> list[Answer]:
        return [answer for answer in self._running if answer is not self.winner]

    async def _wait_for_leave(self) -> None:
        await self._faults.wait()
        while (early := self._paid_until - time.monotonic() - (REQUEST_BURST - 1) * REQUEST_SECONDS) > 0:
            await asyncio.sleep(early)

    def _pay(self) -> None:
        self._paid_until = max(self._paid_until, time.monotonic()) + REQUEST_SECONDS

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    def _cancel(self, unwanted: Callable[[Answer], bool]) -> None:
        for answer in list(filter(unwanted, self._running)):
            self._running.pop(answer).cancel()
            if answer is self._latest:
                self._latest = None

    def _win(self, answer: Answer) -> None:
        if self.winner is not answer and answer in self._running:
            order = list(self._running)
            self._cancel(lambda other: order.index(other) < order.index(answer))
            self.winner = answer
            observe("oracle_delay_seconds", time.monotonic() - answer.asked_at)
            self.wake()

    async def _draft(self, answer: Answer) -> None:
        try:
            for rounds_left in reversed(range(MAX_TOOL_ROUNDS + 1)):
                await self._toolbox.settle()
                if not (requests := await self._ask(answer, self._choice(rounds_left))) or not rounds_left:
                    break
                if read_back := await self._use_tools(answer, requests):
                    answer.text, answer.read_back = f"{answer.text} {read_back}".lstrip(), read_back
                    break
                if not any(map(self._toolbox.wants_reply, requests)):
                    break
                await self._wait_for_leave()
                self._pay()
            answer.done = True
            self._faults.succeeded()
        except Exception as error:
            self._failures += 1
            again = self._faults.failed(error, self._failures)
            if answer is self._latest and again:
                self._latest = None
            elif answer is self._latest:
                self._win(answer)
                self._latest = self.winner = Answer(answer.turn, text=self._apology, done=True)
        finally:
            self._running.pop(answer, None)
            self.wake()

    def _choice(self, rounds_left: int) -> llm.ToolChoice | None:
        """A tool that is demanded is demanded once, or there would never be an answer."""
        if not rounds_left or self._toolbox.choice == "none":
            return "none"
        return self._toolbox.choice if rounds_left == MAX_TOOL_ROUNDS else None

    async def _ask(self, answer: Answer, tool_choice: llm.ToolChoice | None) -> list[Request]:
        context, tools = self._context(), self._toolbox.tools
        requests: list[Request] = []
        usage: llm.CompletionUsage | None = None
        before = len(answer.text)
        gap = " " if answer.text else ""
        self._usage.count_request()
        try:
            choice = tool_choice if tools and tool_choice else NOT_GIVEN
            stream = self._model.chat(chat_ctx=context, tools=tools, tool_choice=choice, conn_options=self._faults.once)
            async with stream, asyncio.timeout(self._faults.timeout) as deadline:
                async for chunk in stream:
                    usage = chunk.usage or usage
                    if not chunk.delta or not chunk.has_response():
                        continue
                    deadline.reschedule(asyncio.get_running_loop().time() + self._faults.timeout)
                    requests += map(self._toolbox.parse, chunk.delta.tool_calls)
                    if text := (chunk.delta.content or "").translate(_UNSPEAKABLE):
                        answer.text, gap = (answer.text + gap + text).lstrip()[:MAX_ANSWER_CHARS], ""
                    if answer.text or requests:
                        self._win(answer)
                    if len(answer.text) == MAX_ANSWER_CHARS or len(requests) >= MAX_CALLS_A_ROUND:
                        return requests[:MAX_CALLS_A_ROUND]
        finally:
            # A cancelled request is billed too, but reports nothing.
            read = sum(len(each.text_content or "") for each in context.items if each.type == "message")
            self._usage.count_tokens(
                usage.prompt_tokens if usage else read // CHARS_PER_TOKEN,
                usage.completion_tokens if usage else (len(answer.text) - before) // CHARS_PER_TOKEN,
            )
        if not requests and not answer.text:
            raise APIConnectionError("Its answer was empty.")
        # Plugins pass a stream that closed cleanly midway for a whole one. It lacks the count that comes last.
        if not requests and not usage and self._reports_usage and answer.text[-1].isalnum():
            self._reports_usage = False
            raise APIConnectionError("Its answer broke off.")
        self._reports_usage = usage is not None
        return requests

    async def _use_tools(self, answer: Answer, requests: list[Request]) -> str | None:
        """Run what may be run, or return the read-back that must come first."""
        toolbox = self._toolbox
        await toolbox.run([each for each in requests if not each.acts])
        if not (actions := [each for each in requests if each.acts and not toolbox.has_run(each)]):
            return None

        def is_final() -> bool:
            return self.turn is not None and self.turn.final and answer.fits(self.turn)

        await self._until(
            is_final if all(each.read_back for each in actions) else lambda: is_final() and self._may_act()
        )
        turn = self.turn
        assert turn
        unconfirmed = [each for each in actions if each.read_back and not toolbox.is_confirmed(each, turn)]
        await toolbox.run([each for each in actions if each not in unconfirmed])
        return toolbox.propose(unconfirmed, answer.id, turn) if unconfirmed else None
