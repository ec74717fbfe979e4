"""Several agents and engines on a real livekit-server: filling them, killing them, draining them, watching them."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import aiohttp
import psutil
from livekit import api

from kame_agent.audio.levels import is_quiet
from kame_agent.lines.chat import PCM_PROTOCOL
from kame_agent.rooms.access import LiveKitAccess
from kame_agent.rooms.admission import REPLACES
from kame_agent.speakers.cascade import CascadeSpeaker
from kame_agent.speakers.echo import EchoSpeaker
from kame_agent.system.tasks import beside
from kame_engine.client import EngineClient
from kame_engine.serving.server import EngineServer
from tests.support.conversation import hum
from tests.support.fleet import cabled, is_ready, metric_reaches, metrics
from tests.support.livekit import Caller, livekit_variables, start_agent
from tests.support.openai_server import Answer, OpenAIServer
from tests.support.phone import Phone, SipService
from tests.support.processes import on_thread, start_engine, start_kame, together, until, wait_until_gone
from tests.support.web import refusal, start_serve


async def start_together(stack, *starts):
    return await asyncio.gather(*(asyncio.to_thread(stack.enter_context, start) for start in starts))


async def all_hear_their_echo(callers, hertz):
    await together(*(caller.hears_echo(hertz) for caller in callers))
    assert not any("kame.error" in caller.attributes for caller in callers)


async def free_slots(engines):
    return [(await EngineClient(engine.url).status()).free for engine in engines]


def terminate_group(running):
    """As systemd does. Return the processes."""
    family = [psutil.Process(running.process.pid), *running.descendants()]
    for process in family:
        process.terminate()
    return family


async def test_two_agents_and_two_engines_fill_up_and_survive_the_death_of_one_of_each(livekit):
    with ExitStack() as servers:
        engines = await start_together(servers, *(start_engine("--model", "echo", "--max-calls", 2) for _ in range(2)))
        first, second = (engine.url for engine in engines)
        flags = ("--agent-name", "fleet", "--max-rooms", 2)
        doomed, survivor = await start_together(
            servers,
            start_agent(livekit, f"{first},{second}", *flags),
            start_agent(livekit, first, "--engine", second, *flags),
        )
        async with AsyncExitStack() as rooms:
            joining = (rooms.enter_async_context(Caller.join(livekit, agent_name="fleet")) for _ in range(4))
            callers = await asyncio.gather(*joining)
            await asyncio.gather(*(caller.answered() for caller in callers))
            assert await free_slots(engines) == [0, 0]
            async with Caller.join(livekit, agent_name="fleet") as late:
                await until(lambda: late.attributes.get("kame.error") == "full" and not late.room.remote_participants)
            assert (doomed.log + survivor.log).count("Leaving room") == 1

            family = doomed.descendants()
            doomed.process.kill()
            await asyncio.to_thread(wait_until_gone, family)
            free = await free_slots(engines)
            assert sum(free) == 2
            callers = [caller for caller in callers if caller.room.name in survivor.log]
            assert len(callers) == 2
            await all_hear_their_echo(callers, 400)

            engines[free.index(min(free))].process.kill()
            await metric_reaches(survivor.url, "kame_failover_seconds_count", 2 - min(free))
            await all_hear_their_echo(callers, 800)

            family = terminate_group(survivor)
            await until(lambda: is_ready(survivor.url, "draining"))
            async with Caller.join(livekit, agent_name="fleet") as late:
                await until(lambda: late.attributes.get("kame.error") == "stopped" and not late.agent_present)
            await all_hear_their_echo(callers, 1200)
        assert await asyncio.to_thread(survivor.process.wait, 60) == 0
        wait_until_gone(family)
        assert "Traceback" not in survivor.log


async def test_an_agent_counts_and_logs_its_calls_but_not_their_words_and_refuses_past_its_own_limit(livekit):
    question, answer, greeting = "Is my code zebra?", "It is giraffe.", "Hello, okapi."
    async with OpenAIServer.start(lambda body: Answer(answer)) as llm, cabled(CascadeSpeaker(hum)) as engine:
        flags = ("--agent-name", "watched", "--log-format", "json", "--max-rooms", 1, "--greeting", greeting)
        oracle = ("--stt", "none", "--llm-base-url", llm.url, "--no-end-call")
        # The first address is of an engine that is down.
        starting = start_agent(livekit, f"{engine.url}/down", "--engine", engine.url, *flags, *oracle)
        with ExitStack() as servers:
            (agent,) = await start_together(servers, starting)
            async with Caller.join(livekit, agent_name="watched") as caller:
                await until(lambda: caller.said() == greeting and caller.states[-2:] == ["speaking", "listening"])
                engine.cut()
                engine.mend()
                await caller.room.local_participant.send_text(question, topic="lk.chat")
                await until(lambda: caller.said() == f"{greeting} {answer}")
                assert (await metrics(agent.url))["kame_agent_active_calls"] == 1
                async with Caller.join(livekit, agent_name="watched") as late:
                    await until(lambda: late.attributes.get("kame.error") == "full")
                assert await engine.calls() == 1
            await metric_reaches(agent.url, "kame_agent_calls_total hung_up", 1)
            counted, log = await metrics(agent.url), agent.log
            await asyncio.to_thread(servers.close)

    expected = {
        "kame_agent_calls_total full": 1,
        "kame_agent_passed_jobs_total": 2,
        "kame_agent_active_calls": 0,
        "kame_agent_engine_up": 1,
        "kame_llm_requests_total": 1,
        "kame_prompt_tokens_total": 100,
        "kame_completion_tokens_total": 10,
        "kame_oracle_delay_seconds_count": 1,
        "kame_response_seconds_count": 1,
        "kame_failover_seconds_count": 1,
    }
    assert {name: counted[name] for name in expected} == expected
    assert counted["kame_frames_total"] > 5 and counted["kame_agent_step_seconds"] > 0
    lines = [json.loads(line) for line in log.splitlines()]
    (began,), (moved,) = ([line for line in lines if word in line["message"]] for word in ("began", "Moved"))
    assert began["call_id"] in began["message"] and moved["call_id"] == began["call_id"]
    assert began["pid"] != agent.process.pid
    assert not any(word in log for word in ("zebra", "giraffe", "okapi"))


async def test_a_phone_hears_why_and_is_transferred_while_its_only_agent_loads_or_drains(livekit):
    async def is_turned_away(code):
        async with Phone.call(livekit, "early") as phone:
            await until(lambda: phone.hung_up_on)
        assert phone.attributes["kame.error"] == code and not is_quiet(phone.audio)
        assert sip.transfers[-1] == (phone.room_name, "tel:+15105551200")

    may_load, engine = threading.Event(), EngineServer()
    async with SipService.before(livekit) as sip, engine.listen("127.0.0.1", 0) as url, AsyncExitStack() as stack:
        stack.callback(may_load.set)
        await stack.enter_async_context(beside(engine.run(lambda report: may_load.wait() and EchoSpeaker(2))))
        flags = ("--engine", url, "--agent-name", "early", "--fallback-to", "+15105551200")
        agent = await stack.enter_async_context(on_thread(start_kame("agent", *flags, env=livekit_variables(sip))))
        await asyncio.to_thread(agent.wait_until_ready, "turned away")
        await is_turned_away("loading")
        may_load.set()
        await asyncio.to_thread(agent.wait_for_log, "registered with LiveKit")
        async with Caller.join(livekit, agent_name="early") as caller:
            await caller.answered()
            agent.process.terminate()
            await is_turned_away("stopped")
            await all_hear_their_echo([caller], 400)
        assert await asyncio.to_thread(agent.process.wait, 60) == 0
        assert "Traceback" not in agent.log


def has_unread_data(process, port):
    """Whether anything from that port waits in a socket, in the network namespace of `process`."""
    rows = (line.split() for line in Path(f"/proc/{process.pid}/net/tcp").read_text().splitlines()[1:])
    return any(row[2].endswith(f":{port:04X}") and int(row[4].partition(":")[2], 16) for row in rows)


async def test_a_job_whose_room_was_dispatched_again_while_its_agent_dawdled_leaves_quietly(livekit):
    with (
        start_engine("--model", "echo", "--max-calls", 2) as engine,
        start_agent(livekit, engine.url, "--max-rooms", 1) as agent,
    ):
        async with LiveKitAccess(livekit.url, livekit.api_key, livekit.api_secret).api() as server:
            process, dispatches = psutil.Process(agent.process.pid), server.agent_dispatch
            process.suspend()
            try:
                await server.room.create_room(api.CreateRoomRequest(name="slow"))
                await until(lambda: has_unread_data(process, livekit.port))  # LiveKit makes its offer a little later.
                (first,) = await dispatches.list_dispatch("slow")
                await dispatches.delete_dispatch(first.id, "slow")
                await dispatches.create_dispatch(
                    api.CreateAgentDispatchRequest(room="slow", attributes={REPLACES: first.id})
                )
            finally:
                process.resume()

        async def one_of_two_jobs_is_left():
            counted = await metrics(agent.url)
            return [counted[f"kame_agent_{name}"] for name in ("jobs_total", "rooms", "active_calls")] == [2, 1, 1]

        async with Caller.join(livekit, "slow") as caller:
            await until(lambda: "listening" in caller.states)
            await until(one_of_two_jobs_is_left)
            await until(lambda: len(caller.room.remote_participants) == 1)
            assert "kame.error" not in caller.attributes


async def test_serve_lets_a_call_finish_when_its_whole_group_is_terminated():
    with start_serve("--model", "echo", "--max-calls", 2, "--log-format", "json") as serve:
        async with aiohttp.ClientSession(serve.url) as http:
            async with http.ws_connect("/api/chat", protocols=[PCM_PROTOCOL]) as socket:
                await socket.receive()
                family = terminate_group(serve)
                await until(lambda: is_ready(serve.url, "stopping"))
                assert await refusal(http.ws_connect("/api/chat")) == 503
                await socket.send_bytes(frame := bytes(3_840))
                while (await socket.receive(60)).data != frame:
                    assert not socket.closed
                counted = await metrics(serve.url)
                assert counted["kame_frames_total"] == counted["kame_engine_frames_total"] == 1
            assert await asyncio.to_thread(serve.process.wait, 60) == 0
        wait_until_gone(family)
        assert len({json.loads(line)["pid"] for line in serve.log.splitlines() if line.startswith("{")}) == 2
