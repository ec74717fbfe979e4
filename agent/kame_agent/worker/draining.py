"""Letting a worker's rooms finish."""

import asyncio
from contextlib import suppress

from livekit.agents import AgentServer

from kame_agent.worker.admission import Admission

POLL_SECONDS = 0.1


async def drain_worker(server: AgentServer, admission: Admission) -> None:
    """Refuse new rooms, and return when the last has ended."""
    # LiveKit's own wait never yields if it meets a job that has just ended, so it is given no time to begin.
    with suppress(TimeoutError):
        await server.drain(timeout=-1)
    while True:
        await asyncio.sleep(POLL_SECONDS)  # First, so that an offer on its way to `admission` is counted.
        if not admission.starting and not server.active_jobs:
            return
