"""Backs off from a provider that fails, and tells of it."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Literal

from livekit.agents import APIStatusError, APITimeoutError
from livekit.agents.types import APIConnectOptions

log = logging.getLogger(__name__)

FIRST_SECONDS = 0.5
MAX_SECONDS = 8
ATTEMPTS = 5
"""For one utterance or answer. By then the caller has moved on."""

ProviderName = Literal["stt", "llm"]
_TITLES = {"stt": "speech recogniser", "llm": "language model"}


class Faults:
    def __init__(self, name: ProviderName, timeout: float, tell: Callable[[str, float | None], None]) -> None:
        self.timeout = timeout
        self.once = APIConnectOptions(max_retry=0, timeout=timeout)
        """The framework's own retries would repeat a stale request, and hide the fault."""
        self._name = name
        self._tell = tell
        self._streak = 0
        self._resume_at = 0.0

    async def wait(self) -> None:
        """Return when the next request may go."""
        while (left := self._resume_at - time.monotonic()) > 0:
            await asyncio.sleep(left)

    def succeeded(self) -> None:
        self._streak = 0

    def failed(self, error: Exception, attempt: int = 1) -> bool:
        """Report a fault, and return whether that request is worth repeating."""
        delay = round(min(FIRST_SECONDS * 2 ** min(self._streak, 8), MAX_SECONDS) * random.uniform(0.8, 1), 2)
        self._streak += 1
        self._resume_at = time.monotonic() + delay
        again = attempt < ATTEMPTS and not is_refusal(error)
        message = f"The {_TITLES[self._name]} {_describe(error)}."
        log.warning("%s %s (%.300s)", message, f"Retrying in {delay} s." if again else "Giving up.", explain(error))
        self._tell(message, delay if again else None)
        return again


def is_refusal(error: Exception) -> bool:
    """Whether the provider objects to the request itself, so that sending it again won't help."""
    return isinstance(error, APIStatusError) and 400 <= error.status_code < 500 and error.status_code not in (408, 429)


def explain(error: Exception) -> str:
    return str(getattr(error, "message", error)) or type(error).__name__


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError | APITimeoutError):
        return "stalled"
    if isinstance(error, APIStatusError) and error.status_code == 429:
        return "is rate-limited"
    return "refused the request" if is_refusal(error) else "failed"
