"""Builds the speaker that the settings name."""

from collections.abc import Callable

from kame_agent.settings import Settings
from kame_agent.speakers.echo import EchoSpeaker
from kame_engine.options import DEFAULT_MODEL
from kame_engine.protocol import Progress
from kame_engine.speaker import Speaker


def build_speaker(settings: Settings, live: bool, report: Callable[[Progress], None]) -> Speaker:
    model = settings.model_name or DEFAULT_MODEL
    if model == "echo":
        return EchoSpeaker(settings.max_calls)
    from kame_engine.runtime.load import load_model

    return load_model(settings.model_options(model, live), report)
