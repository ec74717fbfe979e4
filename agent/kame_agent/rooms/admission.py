"""Which of LiveKit's offers an agent takes.

An agent without room passes an offer on, but LiveKit tells nobody when every agent has done so. The room is then
dispatched again. In that round an agent passes only if it is saturated itself, since its view of the engines may be
stale. In the third it joins, if only to say that it is full. One that is loading or draining acts as a saturated one.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress

from livekit import api
from livekit.agents import AgentServer, JobContext, JobRequest
from livekit.protocol.agent import Job

from kame_agent.call import CallOptions
from kame_agent.fleet.pool import EnginePool
from kame_agent.lines.livekit import STATE_ATTRIBUTE
from kame_agent.rooms.access import API_FAULTS, LiveKitAccess
from kame_agent.rooms.health import AgentHealth
from kame_agent.rooms.reports import Report
from kame_engine.errors import CallError, ErrorCode

log = logging.getLogger(__name__)

OTHERS_SECONDS = 0.4
"""How long the other agents get to take an offer."""
SATURATED_SECONDS = 1.2
"""The same at a saturated agent's first pass, when another is likely to have room and may be busy with a burst."""
REMEMBERED_OFFERS = 1_024
REPLACES = "kame.replaces"
TAKEN = "kame.taken"
"""The name of a dispatch that no agent answers, and whose metadata is the id of one that an agent has accepted.

LiveKit's own list of a dispatch's jobs can lag by seconds, and so can the agent's arrival in the room.
"""
DRAIN_POLL_SECONDS = 0.1
_REFUSALS = {
    ErrorCode.FULL: "This agent is at --max-rooms, or its local models are saturated. Add an agent.",
    ErrorCode.LOADING: "This agent is still loading. Try again in a moment.",
    ErrorCode.STOPPED: "This agent is stopping. Start another.",
}
"""By the code that ends the identity of a job that must turn its caller away."""


class Admission:
    def __init__(self, access: LiveKitAccess, health: AgentHealth, is_loading: bool = False) -> None:
        self._access = access
        self._is_loading = is_loading
        self._health = health
        self._passed: deque[str] = deque(maxlen=REMEMBERED_OFFERS)
        self._taken: deque[Job] = deque(maxlen=REMEMBERED_OFFERS)
        self._starting = 0
        """Jobs that are accepted, and may have no process yet."""

    async def consider(self, request: JobRequest) -> None:
        job, health = request.job, self._health
        for earlier in self._taken:
            if earlier.dispatch_id == job.attributes.get(REPLACES):
                health.take(Report(earlier.id, "over"))  # It will leave, and must not keep its own successor out.
        passes, refusal = self._passed.count(job.room.sid), self._refusal()
        if (passes < 2 and refusal) or (passes < 1 and health.spare_slots() < 1):
            self._passed.append(job.room.sid)
            health.passed.inc()
            patience = SATURATED_SECONDS if refusal and not passes else OTHERS_SECONDS
            await request.reject(terminate=False)
            await asyncio.sleep(patience)
            await self._see_it_answered(job)
            return
        identity = f"agent-{job.id}"
        if refusal:
            identity += f"-{refusal}"
        else:
            health.expect(job.id)
            self._taken.append(job)
        health.jobs.inc()
        accepting = request.accept(name="KAME", identity=identity, attributes={STATE_ATTRIBUTE: "initializing"})
        self._starting += not refusal
        try:
            await asyncio.gather(accepting, self._mark_taken(job))
        finally:
            self._starting -= not refusal

    async def drain(self, server: AgentServer) -> None:
        """Turn new rooms away, and return once those that were taken have ended."""
        self._health.is_draining = True
        while True:
            await asyncio.sleep(DRAIN_POLL_SECONDS)
            if not self._starting and all(_refusal_of(job.accept_arguments.identity) for job in server.active_jobs):
                return

    def _refusal(self) -> ErrorCode | None:
        if self._is_loading:
            return ErrorCode.LOADING
        if self._health.is_draining:
            return ErrorCode.STOPPED
        return ErrorCode.FULL if self._health.saturated else None

    async def _mark_taken(self, job: Job) -> None:
        mark = api.CreateAgentDispatchRequest(room=job.room.name, agent_name=TAKEN, metadata=job.dispatch_id)
        with suppress(*API_FAULTS):  # At worst the room is dispatched again, and this job leaves.
            async with self._access.api() as livekit:
                await livekit.agent_dispatch.create_dispatch(mark)

    async def _see_it_answered(self, job: Job) -> None:
        try:
            async with self._access.api() as livekit:
                dispatches = await livekit.agent_dispatch.list_dispatch(job.room.name)
                dispatch = next((each for each in dispatches if each.id == job.dispatch_id), None)
                taken = any((each.agent_name, each.metadata) == (TAKEN, job.dispatch_id) for each in dispatches)
                if dispatch and not taken and not dispatch.state.jobs:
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
        except API_FAULTS as error:
            if getattr(error, "status", None) != 404:
                log.warning("Room %r may be left without an agent: %s", job.room.name, error)


async def leave_if_replaced(access: LiveKitAccess, job: JobContext) -> None:
    """Leave if this agent took so long over the offer that another had the room dispatched again."""
    with suppress(*API_FAULTS):
        async with access.api() as livekit:
            dispatches = await livekit.agent_dispatch.list_dispatch(job.job.room.name)
        is_deleted = all(each.id != job.job.dispatch_id for each in dispatches)
        if is_deleted and any(REPLACES in each.attributes for each in dispatches):
            await job.room.disconnect()
            job.shutdown("another job has the room")


async def admit(job: JobContext, engines: EnginePool | None, options: CallOptions) -> EnginePool:
    """Return where the job's call gets its slot, unless the job was accepted only to turn its caller away."""
    if refusal := _refusal_of(job.local_participant_identity):
        raise CallError(refusal, _REFUSALS[refusal])
    assert engines
    return engines


def _refusal_of(identity: str) -> ErrorCode | None:
    return next((code for code in _REFUSALS if identity.endswith(f"-{code}")), None)
