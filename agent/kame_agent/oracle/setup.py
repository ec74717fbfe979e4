"""Chooses a host's recogniser and LLM, starts what they need, and gives each call its options."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from kame_agent.call import CallOptions
from kame_agent.oracle.config import OracleConfig
from kame_agent.settings import Settings
from kame_engine.protocol import Capabilities, Progress


@asynccontextmanager
async def start_oracle(
    settings: Settings,
    capabilities: Capabilities,
    *,
    recording: bool = False,
    scripted: bool = False,
    report: Callable[[Progress], None] | None = None,
) -> AsyncIterator[OracleConfig | None]:
    """Enter once per host. `recording` means `kame run`, and `scripted` that it has hints of its own."""
    yield None


def call_options(
    settings: Settings, oracle: OracleConfig | None, *, live: bool = True, loopback: bool = False
) -> CallOptions:
    """`loopback` says that only this machine's users can call, who see drafts unless the settings hide them."""
    show_drafts = settings.drafts == "show" if settings.drafts else loopback
    return CallOptions(settings.sampling(), live, settings.instructions, settings.greeting, oracle, show_drafts)
