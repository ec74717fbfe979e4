"""This engine, as a subject."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from kame_engine.bench.timing import timed
from kame_engine.runtime.batch import Batch
from kame_engine.runtime.runner import Runner, captured
from kame_engine.runtime.warmup import Rehearsal


class OurSubject:
    def __init__(self, runner: Runner, rehearsal: Rehearsal, calls: int, position: int) -> None:
        self._runner = runner
        self._rows = rehearsal.rows([max(position, runner.step.config.first_output_step)] * calls)
        self._stage_graphs = self._capture_stages() if runner.uses_graphs else None

    @torch.inference_mode()
    def timed_step(self) -> Sequence[float]:
        """The whole step is timed apart from its stages, as the server runs it: from samples in to samples out."""
        runner, device = self._runner, self._runner.step.device
        if self._stage_graphs:
            stages = [timed(graph, device)[1] for graph in self._stage_graphs]
        else:
            stages = [timed(stage, device)[1] for stage in self._stages(host=True)]
        whole = timed(partial(runner.run, self._rows), device)[1]
        self._rows = [row._replace(position=row.position + 1, noise_key=row.noise_key + 1) for row in self._rows]
        return [*stages, whole]

    def _stages(self, host: bool) -> list[Callable[[], Any]]:
        step = self._runner.step
        passed: dict[str, torch.Tensor] = {}
        batch = Batch.unpack(self._runner.upload(self._rows), self._rows if host else None)
        return [
            lambda: passed.update(codes=step.encode(batch)),
            lambda: passed.update(tokens=step.generate(batch, passed["codes"])[0]),
            lambda: step.decode(batch, passed["tokens"]),
        ]

    @torch.inference_mode()
    def _capture_stages(self) -> list[Callable[[], Any]]:
        # Kept, because the graphs read the tensors that these hold.
        self._captured_stages = self._stages(host=False)
        for stage in self._captured_stages:
            stage()
        return [captured(stage) for stage in self._captured_stages]
