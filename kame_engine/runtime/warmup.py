"""Everything slow that happens once: compiling, checking kernels, capturing graphs, and timing the step."""

import time

import numpy as np

from kame_engine.frames import FRAME_SAMPLES
from kame_engine.kernels import Kernels
from kame_engine.kernels.audit import audited
from kame_engine.runtime.batch import Row
from kame_engine.runtime.runner import Runner, buckets

STEP_BUDGET_SECONDS = 0.06
"""Of a frame's 80 ms, the rest is for hiccups."""
_CPU_WARM_SIZES = 8


class Rehearsal:
    """Steps made-up calls. What they leave in a slot is never read by a real call, which starts at position 0."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._filled = 0
        self._audio = np.random.default_rng(0).normal(0, 0.1, FRAME_SAMPLES).astype(np.float32)

    def rows(self, positions: list[int]) -> list[Row]:
        """Calls in the first slots, at these positions, sampling as usual."""
        step = self._runner.step
        for slot in range(self._filled, len(positions)):
            step.fill(slot)
        self._filled = max(self._filled, len(positions))
        config = step.config
        sampling = (min(250, config.card), min(25, config.text_outputs), 0.8, 0.7)
        return [
            Row(slot, position, config.text_padding, 7 * position + slot, *sampling, self._audio)
            for slot, position in enumerate(positions)
        ]

    def prepare(self) -> None:
        """Run each batch size for the first time, which compiles whatever it needs."""
        runner, step = self._runner, self._runner.step
        if step.kernels == Kernels():
            for size in range(1, min(step.slots, _CPU_WARM_SIZES) + 1):
                runner.run([Row(slot, 0) for slot in range(size)])
            return
        # A young call shows a bad write, and an old one a bad wrap of the ring.
        ages = [step.config.first_output_step + 1, 2 * step.config.context + 5, step.config.context // 3 + 2]
        for size in buckets(step.slots):
            for turn in range(2 if size == 1 else 1):
                with audited(step.kernels):
                    runner.run(self.rows([ages[(slot + turn) % len(ages)] for slot in range(size)]))
        if step.device.type == "cuda" and step.kernels.capturable:
            runner.capture(buckets(step.slots))

    def seconds(self, calls: int, position: int) -> float:
        rows = self.rows([position] * calls)
        times: list[float] = []
        while len(times) < 2 or (len(times) < 5 and sum(times) < 1):
            started = time.perf_counter()
            self._runner.run(rows)
            times.append(time.perf_counter() - started)
        return sorted(times)[(len(times) - 1) // 2]

    def calls_in_time(self, position: int) -> int:
        """The most calls at `position` that a step carries within the budget, and at least 1."""
        fitting, too_many = 1, self._runner.step.slots + 1
        while too_many - fitting > 1:
            calls = min(2 * fitting, (fitting + too_many) // 2)
            if self.seconds(calls, position) <= STEP_BUDGET_SECONDS:
                fitting = calls
            else:
                too_many = calls
        return fitting
