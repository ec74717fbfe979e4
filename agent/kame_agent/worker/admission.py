"""Which of LiveKit's offers an agent takes.

An agent without room passes an offer on, but LiveKit tells nobody when every agent has done so. The room is then
dispatched again. In that round an agent passes only if it is saturated itself, since its view of the engines may be
stale. In the third it joins, if only to say that it is full.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from livekit import api
from livekit.agents import JobContext, JobRequest
from livekit.protocol.agent import Job

from kame_agent.livekit_access import LiveKitAccess
from kame_agent.transports.livekit import STATE_ATTRIBUTE
from kame_agent.worker.health import AgentHealth
from kame_engine.client import OpenCall
from kame_engine.errors import CallError
from kame_engine.protocol import Sampling

log = logging.getLogger(__name__)

OTHERS_SECONDS = 0.4
"""How long the other agents get to take an offer."""
REMEMBERED_OFFERS = 1_024
_API_FAULTS = (api.TwirpError, aiohttp.ClientError, OSError)
REPLACES = "kame.replaces"
_ONLY_TO_REFUSE = "-full"
"""Ends the identity of a job that must turn its caller away."""


class Admission:
    def __init__(self, access: LiveKitAccess, health: AgentHealth) -> None:
        self._access = access
        self._health = health
        self._passed: deque[str] = deque(maxlen=REMEMBERED_OFFERS)

    async def consider(self, request: JobRequest) -> None:
        job, health = request.job, self._health
        passes = self._passed.count(job.room.sid)
        if (passes < 2 and health.saturated) or (passes < 1 and health.spare_slots() < 1):
            self._passed.append(job.room.sid)
            health.passed.inc()
            await request.reject(terminate=False)
            await self._see_it_answered(job)
            return
        identity = f"agent-{job.id}"
        if health.saturated:
            identity += _ONLY_TO_REFUSE
        else:
            health.expect(job.id)
        health.jobs.inc()
        await request.accept(name="KAME", identity=identity, attributes={STATE_ATTRIBUTE: "initializing"})

    async def _see_it_answered(self, job: Job) -> None:
        await asyncio.sleep(OTHERS_SECONDS)
        try:
            async with self._access.api() as livekit:
                dispatch = await livekit.agent_dispatch.get_dispatch(job.dispatch_id, job.room.name)
                if dispatch and not dispatch.state.jobs:
                    # Every agent that passed gets here, and this succeeds for one of them.
                    await livekit.agent_dispatch.delete_dispatch(dispatch.id, job.room.name)
                    await livekit.agent_dispatch.create_dispatch(
                        api.CreateAgentDispatchRequest(
                            room=job.room.name,
                            agent_name=dispatch.agent_name,
                            metadata=dispatch.metadata,
                            attributes={**dispatch.attributes, REPLACES: dispatch.id},
                        )
                    )
        except _API_FAULTS as error:
            if getattr(error, "status", None) != 404:
                log.warning("Room %r may be left without an agent: %s", job.room.name, error)


async def was_replaced(access: LiveKitAccess, job: Job) -> bool:
    """Whether this agent took so long over the offer that another had the room dispatched again."""
    with suppress(*_API_FAULTS):
        async with access.api() as livekit:
            dispatches = await livekit.agent_dispatch.list_dispatch(job.room.name)
        if all(each.id != job.dispatch_id for each in dispatches):
            return any(REPLACES in each.attributes for each in dispatches)
    return False


def must_refuse(job: JobContext) -> bool:
    return job.local_participant_identity.endswith(_ONLY_TO_REFUSE)


class NoSlots:
    """Takes the engines' place in a job that must refuse, so that its caller is told as if they were full."""

    @asynccontextmanager
    async def open(self, sampling: Sampling | None = None, live: bool = True) -> AsyncIterator[OpenCall]:
        raise CallError("full", "This agent is at --max-rooms, or its local models are saturated. Add an agent.")
        yield
