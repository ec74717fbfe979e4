"""How each of our processes starts and stops."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("kame_agent", "kame_engine"):
        logging.getLogger(package).setLevel(logging.INFO)


def run_process(main: Coroutine[Any, Any, None]) -> bool:
    """Run `main` until it returns, or until Ctrl-C or SIGTERM cancels it. Return whether it finished."""

    async def supervised() -> None:
        task = asyncio.ensure_future(main)
        with suppress(NotImplementedError):  # Windows has no such handlers.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await task

    configure_logging()
    with suppress(asyncio.CancelledError):
        asyncio.run(supervised())
        return True
    return False
