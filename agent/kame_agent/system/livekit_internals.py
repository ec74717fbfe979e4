"""Every use of LiveKit's private names, and every workaround for how it behaves.

Its documented hooks for subclasses, such as `LLMStream._run`, are not among them. Each function does without its name
if that goes, and a test fails.
"""

import asyncio
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from livekit.agents import AgentSession, JobContext, llm, stt
    from livekit.agents.voice import SpeechHandle
    from livekit.agents.voice.room_io import AudioInputOptions

_reports = logging.getLogger("kame_agent.reports")


def finish_before_exit(job: "JobContext", task: asyncio.Task[None]) -> None:
    """Have `task` cancelled and awaited, still in the room, if the worker is killed. No public hook runs then."""
    with suppress(AttributeError):
        job._track_pending_task(task, name="the call")


def keep_hearing_ctrl_c() -> None:
    """Stop the worker from ignoring Ctrl-C while it starts a job. On Linux, jobs inherit that from the fork server."""
    from livekit.agents.ipc import supervised_proc

    if sys.platform == "linux":
        supervised_proc._mask_ctrl_c = nullcontext  # type: ignore[assignment]


def hide_false_warnings() -> None:
    """Drop the warning that comes when we close an audio stream which LiveKit freed as its sender left."""
    logging.getLogger("livekit").addFilter(lambda record: "drop unknown FFI handle" not in record.getMessage())


def send_to_worker(report: object) -> None:
    """Send `report` from a job, as a log record: LiveKit carries nothing else to the worker on every platform."""
    _reports.info("report", extra={"report": report})


@contextmanager
def receiving_from_jobs(take: Callable[[Any], None]) -> Iterator[None]:
    """Give `take` each report on this loop during the block. None reaches the log."""
    loop = asyncio.get_running_loop()

    class Receiver(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            loop.call_soon_threadsafe(take, vars(record)["report"])

    _reports.setLevel(logging.INFO)
    _reports.propagate = False
    _reports.addHandler(receiver := Receiver())
    try:
        yield
    finally:
        _reports.removeHandler(receiver)


def lenient_tool_schemas(openai_llm: type) -> dict[str, bool]:
    """The options that keep OpenAI's plugin from sending strict schemas, which few other servers take."""
    return {name: False for name in inspect.signature(openai_llm).parameters if name == "_strict_tool_schema"}


def tell_tool_calls_apart_by_id(stream: "llm.LLMStream") -> None:
    """Renumber the tool calls of a stream that has yet to start. OpenAI's plugin keeps only one call of each index."""
    ids: dict[str, int] = {}

    def renumbering(id: str, choice: Any, *rest: Any) -> Any:
        for call in getattr(choice.delta, "tool_calls", None) or ():
            if call.id:
                call.index = ids.setdefault(f"{call.index} {call.id}", len(ids))
        return parse(id, choice, *rest)

    from livekit.agents.inference.llm import LLMStream

    if isinstance(stream, LLMStream):
        with suppress(AttributeError):
            parse, stream._parse_choice = stream._parse_choice, renumbering  # type: ignore[method-assign,assignment]


def expect_keywords(recogniser: "stt.STT", keywords: Sequence[str]) -> None:
    """Give a recogniser keywords as a session would. Each plugin's own argument has another name and form."""
    with suppress(AttributeError):
        recogniser._update_session_keyterms(list(keywords))


def needs_flush(recogniser: "stt.STT") -> bool:
    """Whether a stream gives a final transcript only after `flush()`. Cartesia's plugin doesn't declare it."""
    is_cartesias = recogniser.provider == "Cartesia" and recogniser.model.startswith("ink-whisper")
    return recogniser.capabilities.manual_flush or is_cartesias


def send_whole_history(model: "llm.LLM") -> None:
    """Keep a Responses LLM from building on the provider's copy of its last answer, which may be an unspoken draft."""
    with suppress(AttributeError):
        if hasattr(model, "_prev_resp_id"):
            model._opts.store = False  # type: ignore[attr-defined]


def provider_of_running_session() -> str | None:
    """Whose model is in charge of the AgentSession for which this code runs, or None outside of one."""
    from livekit.agents.voice import agent_activity

    with suppress(AttributeError, LookupError):
        return str(getattr(agent_activity._AgentActivityContextVar.get().llm, "provider", ""))
    return None


def session_of(duplex: object) -> "AgentSession[Any] | None":
    """The session that runs a `DuplexSession`, found through the objects that listen to its events."""
    for event in ("function_call", "generation_created"):
        duplex = getattr(next(iter(getattr(duplex, "_events", {}).get(event, ())), None), "__self__", None)
    return getattr(duplex, "session", None)


def watch_items(speech: "SpeechHandle", take: "Callable[[llm.ChatItem], None]") -> None:
    """Give `take` a tool's result at once. The framework would hold it until the model fell silent."""
    with suppress(AttributeError):
        speech._add_item_added_callback(take)


def end_default_warm_up(session: "AgentSession[Any]") -> None:
    """End the echo canceller's warm-up, in which the caller is not heard, unless the user asked for it."""
    with suppress(AttributeError):
        if not session._aec_warmup_duration_explicit:
            session._on_aec_warmup_expired()
            session._aec_warmup_duration_explicit = True
            session.options.aec_warmup_duration = None


def room_audio_options(session: "AgentSession[Any]") -> "AudioInputOptions | None":
    with suppress(AttributeError):
        return session._room_io._options.get_audio_input_options() if session._room_io else None
    return None


def keep_causes(model: "llm.LLM") -> None:
    """Have an LLM's errors keep the client's, which has the headers. A stream overwrites it as it raises them."""
    model.on("error", _keep_cause)


def _keep_cause(event: "llm.LLMError") -> None:
    event.error.__cause__ = event.error.__cause__ or event.error.__context__
