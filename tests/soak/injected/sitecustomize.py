"""Faults that can't be caused from outside. With this folder on `PYTHONPATH`, every Python process gets them."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

# As a tool that blocks would: the event loop stops, and native threads go on.
signal.signal(signal.SIGUSR2, lambda *_: time.sleep(1))

if "kame_agent.speakers.host" in sys.orig_argv:
    from kame_agent.speakers.echo import EchoSpeaker

    quick_step = EchoSpeaker.step

    def step(self, batch):
        """It takes the seconds that `SOAK_STEP_FILE` holds, while that exists."""
        with suppress(FileNotFoundError):
            time.sleep(float(Path(os.environ["SOAK_STEP_FILE"]).read_text() or 0))
        return quick_step(self, batch)

    EchoSpeaker.step = step
