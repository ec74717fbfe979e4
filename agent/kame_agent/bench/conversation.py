"""From the end of a question to the first sound of its answer, beside the same parts run one after another."""

import asyncio
import statistics
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from livekit.agents import utils
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kame_agent.bench.questions import spoken_questions
from kame_agent.call import Call, CallOptions
from kame_agent.events import Event, StateChange, TranscriptUpdate
from kame_agent.levels import is_quiet
from kame_agent.local.client import LocalLLM
from kame_agent.local.cores import usable_cores
from kame_agent.oracle.activity import VoiceActivity, audio_frame
from kame_agent.oracle.history import History
from kame_agent.oracle.listener import END_OF_TURN
from kame_agent.oracle.prompt import Prompt
from kame_agent.oracle.providers import build_llm, build_stt
from kame_agent.oracle_config import OracleConfig, Provider
from kame_agent.oracle_setup import call_options, start_oracle
from kame_agent.process import run_process
from kame_agent.settings import Settings
from kame_agent.speakers.host import start_speaker
from kame_engine.client import EngineClient
from kame_engine.errors import KameError
from kame_engine.frames import FRAME_SAMPLES, FRAME_SECONDS, SAMPLE_RATE, Samples, silence

PATIENCE_SECONDS = 60
BREATH_SECONDS = 0.5
"""Between an answer's end and the next question."""

Report = dict[str, Any]


@dataclass
class Exchange:
    heard: str = ""
    answer: str = ""
    seconds: float | None = None
    stages: dict[str, float] = field(default_factory=dict)


class _Line:
    """A caller in real time. A frame is sent when its last sample has been spoken."""

    def __init__(self) -> None:
        self.exchange = Exchange()
        self.spoken_at: float | None = None
        self.speaking = False
        self.tap: Callable[[Samples], Awaitable[None]] | None = None
        self._waiting: deque[Samples] = deque()
        self._padding = 0

    def ask(self, question: Samples) -> None:
        self.exchange, self.spoken_at = Exchange(), None
        self._padding = -len(question) % FRAME_SAMPLES
        self._waiting.extend(np.pad(question, (0, self._padding)).reshape(-1, FRAME_SAMPLES))

    async def frames(self) -> AsyncIterator[Samples]:
        due = time.monotonic()
        while True:
            due += FRAME_SECONDS
            await asyncio.sleep(due - time.monotonic())
            if len(self._waiting) == 1:
                self.spoken_at = due - self._padding / SAMPLE_RATE
            frame = self._waiting.popleft() if self._waiting else silence()
            if self.tap:
                await self.tap(frame)
            yield frame

    async def play(self, frame: Samples) -> None:
        if self.spoken_at and self.exchange.seconds is None and not is_quiet(frame):
            self.exchange.seconds = time.monotonic() - self.spoken_at

    async def publish(self, event: Event) -> None:
        if isinstance(event, StateChange):
            self.speaking = event.state == "speaking"
        elif isinstance(event, TranscriptUpdate) and event.role == "agent" and not event.final:
            self.exchange.answer = event.text.strip()
        elif isinstance(event, TranscriptUpdate) and event.role == "user":
            self.exchange.heard = event.text


class _Sequential:
    """The baseline waits for the turn's end, recognises, writes the answer, then speaks. It too has a cached prefix."""

    def __init__(self, config: OracleConfig, instructions: str | None, line: _Line) -> None:
        assert isinstance(config.stt, Provider) and isinstance(config.llm, Provider)
        self.recogniser = build_stt(config.stt, config.language)
        self.model = build_llm(config.llm)
        self.activity = VoiceActivity()
        self._prompt = Prompt(config, duplex=False, instructions=instructions)
        self._system = self._prompt.system()
        self._history = History(config.history_chars)
        self._line = line
        self._audio: deque[np.ndarray] = deque()
        self._quiet = 0
        line.tap = self._hear

    async def prepare(self) -> None:
        self._audio.clear()
        if isinstance(self.model, LocalLLM):
            await self.model.prime(self._history.to_continue(self._system), [])

    async def answer(self, call: Call) -> None:
        line, times = self._line, {}
        await _until(lambda: line.spoken_at is not None and self._quiet >= END_OF_TURN, poll=0.005)
        times["end of turn"] = time.monotonic()
        recognised = await self.recogniser.recognize(audio_frame(self._audio))
        line.exchange.heard = recognised.alternatives[0].text if recognised.alternatives else ""
        self._history.user(str(line.spoken_at), line.exchange.heard)
        times["recogniser"] = time.monotonic()
        context = self._history.to_answer(self._system)
        self._prompt.tell_time(context)
        text = (await self.model.chat(chat_ctx=context).collect()).text
        times["LLM"] = time.monotonic()
        await call.hint(text)
        self._history.agent(f" {text} ")
        starts = (line.spoken_at or 0, *times.values())
        line.exchange.stages = {name: end - start for (name, end), start in zip(times.items(), starts, strict=False)}

    async def _hear(self, frame: Samples) -> None:
        for window in await self.activity.windows(frame):
            self._audio.append(window.pcm)
            self._quiet = 0 if window.speech else self._quiet + 1


def measure(settings: Settings, files: Sequence[Path] = ()) -> Report:
    """Hold two conversations with the CPU voice, on `files` or on questions that the voice itself speaks."""
    if settings.model_name not in (None, "cpu"):
        raise KameError("--conversation measures the CPU voice. Leave out --model, or give --model cpu.")
    settings = settings.model_copy(update={"model": "cpu", "hf_repo": None, "greeting": None, "tools": []})
    report: Report = {}
    if not run_process(_measure(settings, spoken_questions(settings, files), report)):
        raise KameError("The benchmark was stopped before its end.")
    return report


async def _measure(settings: Settings, questions: list[Samples], report: Report) -> None:
    async with start_speaker(settings) as speaker:
        capabilities = (await speaker.ready()).capabilities
        assert capabilities
        async with start_oracle(settings, capabilities) as oracle:
            if not oracle or not isinstance(oracle.stt, Provider) or not isinstance(oracle.llm, Provider):
                raise KameError("A conversation needs a recogniser and an LLM. Leave out --stt none and --llm none.")
            options, memory = call_options(settings, oracle), [0]
            ours = await _converse(speaker.client, options, questions, None, memory)
            baseline = await _converse(speaker.client, replace(options, oracle=None), questions, oracle, [0])
    report |= {
        "version": 1,
        "stt": oracle.stt.model,
        "llm": oracle.llm.model,
        "threads": usable_cores(),
        "memory_bytes": max(memory),
        "kame": _summary(ours),
        "sequential": _summary(baseline),
    }


async def _converse(
    engine: EngineClient,
    options: CallOptions,
    questions: list[Samples],
    parts: OracleConfig | None,
    memory: list[int],
) -> list[Exchange]:
    """With `parts`, the baseline answers in place of the call's oracle."""
    line, exchanges, sequential = _Line(), [], None
    async with AsyncExitStack() as stack:
        call = await stack.enter_async_context(Call.open(engine, options))
        if parts:
            await stack.enter_async_context(utils.http_context.open())
            sequential = _Sequential(parts, options.instructions, line)
            for part in (sequential.recogniser, sequential.model, sequential.activity):
                stack.push_async_callback(part.aclose)
        running = (await stack.enter_async_context(asyncio.TaskGroup())).create_task(call.run(line))
        for question in questions:
            await asyncio.sleep(BREATH_SECONDS)
            if sequential:
                await sequential.prepare()
            line.ask(question)
            with suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS + len(question) / SAMPLE_RATE):
                    if sequential:
                        await sequential.answer(call)
                    await _until(lambda: line.exchange.seconds is not None and line.speaking)
                    memory.append(_resident_bytes())
                    await _until(lambda: not line.speaking and not call.busy)
            exchanges.append(line.exchange)
        running.cancel()
    return exchanges


async def _until(condition: Callable[[], bool], poll: float = 0.05) -> None:
    while not condition():
        await asyncio.sleep(poll)


def _resident_bytes() -> int:
    this = psutil.Process()
    return sum(process.memory_info().rss for process in (this, *this.children(recursive=True)))


def _summary(exchanges: list[Exchange]) -> Report:
    """A question that got no answer counts as the longest wait."""
    median = statistics.median(PATIENCE_SECONDS if each.seconds is None else each.seconds for each in exchanges)
    return {"median_seconds": median, "exchanges": [asdict(each) for each in exchanges]}


def show(report: Report) -> None:
    ours, baseline = report["kame"], report["sequential"]
    times = (Column(name, justify="right") for name in ("kame", "sequential"))
    table = Table("heard", "answer", *times, title="End of speech to first sound")
    for pair in zip(ours["exchanges"], baseline["exchanges"], strict=True):
        waits = ("none" if each["seconds"] is None else f"{each['seconds']:.2f} s" for each in pair)
        table.add_row(Text(pair[0]["heard"]), Text(pair[0]["answer"]), *waits)
    table.add_section()
    table.add_row("median", "", f"{ours['median_seconds']:.2f} s", f"{baseline['median_seconds']:.2f} s")
    console = Console(highlight=False)
    console.print(table)
    if timed := [each["stages"] for each in baseline["exchanges"] if each["stages"]]:
        medians = (f"{name} {statistics.median(each[name] for each in timed):.2f} s" for name in timed[0])
        console.print(f"Sequential stages: {', '.join(medians)}, then the voice.")
    ratio = ours["median_seconds"] / baseline["median_seconds"]
    console.print(f"Ratio: {ratio:.2f}. Memory of all processes: {report['memory_bytes'] / 1e9:.2f} GB.")
