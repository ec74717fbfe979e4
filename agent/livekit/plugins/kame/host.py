"""The AgentSession that a model runs in. `DuplexModel` gives no access to it, so this alone reads private names."""

import logging
from collections.abc import Callable
from typing import Any

from livekit.agents import AgentSession, SpeechCreatedEvent, llm, utils
from livekit.plugins.kame.defaults import FRAME_MS

log = logging.getLogger(__name__)


class Host:
    def __init__(self, session: AgentSession[Any], take_item: Callable[[llm.ChatItem], None]) -> None:
        self._session = session
        self._take_item = take_item
        session.on("speech_created", self._watch)
        self._end_warm_up()
        self._check_room()

    @classmethod
    def find(cls, duplex: object, take_item: Callable[[llm.ChatItem], None]) -> "Host | None":
        """`take_item` sees a tool's result at once, which the framework would hold until the model fell silent."""
        activity = _listener(_listener(duplex, "function_call"), "generation_created")
        if isinstance(session := getattr(activity, "session", None), AgentSession):
            return cls(session, take_item)
        log.warning("The AgentSession is out of reach. Give it aec_warmup_duration=None and kame.room_options().")
        return None

    @property
    def is_playing(self) -> bool:
        """Once it has interrupted an utterance, the framework ignores the rest, tool calls included."""
        return (speech := self._session.current_speech) is not None and not speech.interrupted

    def leave(self) -> None:
        self._session.off("speech_created", self._watch)

    def _watch(self, event: SpeechCreatedEvent) -> None:
        event.speech_handle._add_item_added_callback(self._take_item)

    def _end_warm_up(self) -> None:
        session = self._session
        if not session._aec_warmup_duration_explicit:
            session._aec_warmup_duration_explicit = True
            session.options.aec_warmup_duration = None
            session._on_aec_warmup_expired()
        elif seconds := session.options.aec_warmup_duration:
            log.warning(
                "aec_warmup_duration makes the model deaf for %g s when it first speaks. Leave it out.", seconds
            )

    def _check_room(self) -> None:
        if not (room := self._session._room_io) or not (audio := room._options.get_audio_input_options()):
            return
        unasked_gain = not utils.is_given(audio.auto_gain_control) and audio.noise_cancellation is None
        harms = {
            f"frames of {audio.frame_size_ms} ms add delay": audio.frame_size_ms > FRAME_MS,
            "gain control amplifies the noise in the caller's pauses": unasked_gain,
            "most pre-connect audio is dropped, to keep real time": audio.pre_connect_audio,
        }
        if found := [harm for harm, present in harms.items() if present]:
            log.warning("With a duplex model, %s. Start with room_options=kame.room_options().", "; ".join(found))


def _listener(emitter: object, event: str) -> object:
    """The object whose method first subscribed to `event`."""
    return getattr(next(iter(getattr(emitter, "_events", {}).get(event, ())), None), "__self__", None)
