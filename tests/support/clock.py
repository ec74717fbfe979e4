"""An event loop whose clock jumps to the next timer, so that a test of minutes is exact and takes no time."""

import asyncio
import selectors


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        super().__init__(_Skipping(self))

    def time(self):
        return self.now


class _Skipping(selectors.SelectSelector):
    def __init__(self, loop):
        super().__init__()
        self._loop = loop

    def select(self, timeout=None):
        assert timeout is not None, "Every task waits for something that will never happen."
        self._loop.now += timeout + 1e-9  # A real clock never stands still, and loops that poll it rely on that.
        return []


def simulate(coroutine):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(coroutine)
