"""Child processes that serve something on loopback and end with their parent.

The parent writes one line of JSON to the child's input and keeps it open; its closing, however the parent
dies, ends the child. The child answers with lines of JSON: its address, and its error if it fails.
"""

import asyncio
import json
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

from kame_agent.process import run_process
from kame_engine.errors import KameError

STOP_SECONDS = 5

Announce = Callable[[str], None]


class Child:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self.pid = process.pid
        self.url = ""
        self._process = process

    async def failure(self) -> NoReturn:
        """Wait for as long as the child lives, then raise its error. One task at a time may wait."""
        while True:
            await self._next_report()

    async def _next_report(self) -> dict[str, str]:
        assert self._process.stdout
        if not (line := await self._process.stdout.readline()):
            status = await self._process.wait()
            advice = "It was killed; the machine may be out of memory." if status == -9 else "See the log above."
            raise KameError(f"The {self.name} stopped with status {status}. {advice}")
        report: dict[str, str] = json.loads(line)
        if "error" in report:
            raise KameError(report["error"])
        return report


@asynccontextmanager
async def start_child(name: str, module: str, request: dict[str, Any]) -> AsyncIterator[Child]:
    """Run `module`, which calls `run_as_child`, and yield once it listens."""
    # -P keeps the user's own agent.py or kame_engine folder off the child's path.
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE
    )
    assert process.stdin
    try:
        process.stdin.write(json.dumps(request).encode() + b"\n")
        child = Child(name, process)
        child.url = (await child._next_report())["url"]
        yield child
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        except TimeoutError:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def run_as_child(serve: Callable[[dict[str, Any], Announce], Coroutine[Any, Any, None]]) -> None:
    """The child's side: call `serve` with the parent's request and a function that announces its address."""
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints must not be taken for a report.
    # A terminal or a supervisor signals the whole group, but the parent decides when its child ends.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not (line := sys.stdin.buffer.readline()):
        return

    def report(**record: str) -> None:
        print(json.dumps(record), file=reports, flush=True)

    def end_with_parent() -> None:
        while os.read(0, 1):
            pass
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        run_process(serve(json.loads(line), lambda url: report(url=url)))
    except KameError as error:
        report(error=str(error))
        os._exit(1)
