import asyncio
from types import SimpleNamespace

import pytest

from kame_agent.rooms.admission import DRAIN_POLL_SECONDS, Admission
from kame_agent.rooms.health import AgentHealth
from kame_agent.system.metrics import CallMetrics


def job(identity):
    return SimpleNamespace(accept_arguments=SimpleNamespace(identity=identity))


@pytest.mark.parametrize("last", ["running", "starting"])
async def test_a_drain_waits_for_the_last_call_but_not_for_a_caller_who_is_being_turned_away(last):
    admission = Admission(None, health := AgentHealth(CallMetrics()))
    server = SimpleNamespace(active_jobs=[job("agent-1-stopped"), *[job("agent-2")] * (last == "running")])
    admission._starting = last == "starting"
    drain = asyncio.create_task(admission.drain(server))
    await asyncio.sleep(3 * DRAIN_POLL_SECONDS)
    assert health.is_draining and not drain.done()
    del server.active_jobs[1:]
    admission._starting = 0
    await drain
