"""livekit-server is killed in the middle of a call, and started again."""

import asyncio
import time
from contextlib import ExitStack

import psutil

from tests.soak import calls
from tests.soak.callers import in_room
from tests.soak.findings import Finding
from tests.soak.site import start_site
from tests.support.livekit import start_livekit
from tests.support.processes import until
from tests.support.web import fetch


async def restart():
    with start_site("--model", "echo", "--max-calls", 2) as site, ExitStack() as second:
        room = site.tokens()
        async with in_room(room.url, room.caller, lambda audio: None):
            (server,) = [child for child in psutil.Process().children() if child.name() == "livekit-server"]
            server.kill()
            await asyncio.to_thread(server.wait)
            await calls.over_pcm(site)
            second.enter_context(start_livekit(site.livekit))
            restarted = time.monotonic()
            site.serve.wait_for_log(r"(?s)registered with LiveKit.*registered with LiveKit")
            await calls.over_livekit(site)
            answered = time.monotonic() - restarted
            await until(lambda: fetch(f"{site.url}/readyz")[0] == 200)
        await site.idle()
    measured = f"a new call is answered after {answered:.0f} s, and every slot comes back"
    return [Finding("restart of livekit-server", "LiveKit", measured, answered <= calls.ANSWER_SECONDS)]
