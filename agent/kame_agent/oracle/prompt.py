"""What the LLM is told before the conversation."""

from collections.abc import Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

ROLE = "You are a helpful voice assistant."
MANNER = "Your words are spoken aloud, so answer in one short, complete sentence, with no lists or symbols."
UNFINISHED = "If the caller's sentence is unfinished, answer what they are most likely asking."
TOOLS = "Call a tool without announcing it, and never say that something is done before its tool says so."
LANGUAGES = {
    "de": "German",
    "es": "Spanish",
    "fr": "French",
    "it": "Italian",
    "ja": "Japanese",
    "ko": "Korean",
    "nl": "Dutch",
    "pl": "Polish",
    "pt": "Portuguese",
    "ru": "Russian",
    "zh": "Chinese",
}


def system_prompt(
    instructions: str | None, language: str, timezone: str | None, duplex: bool, tools: bool, facts: Sequence[str] = ()
) -> str:
    """The time comes last, so that a provider's cache of the rest stays good."""
    now = datetime.now().astimezone(ZoneInfo(timezone) if timezone else None)
    parts = [instructions or ROLE, MANNER]
    if duplex:
        parts.append(UNFINISHED)
    if tools:
        parts.append(TOOLS)
    if language != "en":
        parts.append(f"Speak {LANGUAGES.get(language, f'the language whose code is {language}')}.")
    parts += facts
    # As a sentence, it makes a small model plead that it has no real-time access.
    parts.append(f"(Clock: {now:%A, %B} {now.day}, {now:%Y, %H:%M %Z})")
    return "\n".join(parts)
