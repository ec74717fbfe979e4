"""Carries rows to the step and its results back: eagerly, or by replaying a CUDA graph for the batch's bucket."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from kame_engine.frames import FRAME_SAMPLES, Samples
from kame_engine.runtime.batch import PACKED_WIDTH, Row, pack
from kame_engine.runtime.step import Step

BUCKET_STEP = 8
_Result = TypeVar("_Result")


def buckets(slots: int) -> list[int]:
    return [size for size in (1, 2, 4, *range(BUCKET_STEP, slots, BUCKET_STEP)) if size < slots] + [slots]


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton and graph capture use the thread's current device, not their tensors'."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def captured(work: Callable[[], _Result], pool: Any = None) -> Callable[[], _Result]:
    """`work` as a CUDA graph. It must have run once already, so that nothing is compiled during the capture."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()

    def replay() -> _Result:
        graph.replay()
        return result

    return replay


class Runner:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._on_gpu = step.device.type == "cuda"
        width = FRAME_SAMPLES + 1 + step.config.agent_streams
        self._host_input = torch.zeros(step.slots, PACKED_WIDTH, pin_memory=self._on_gpu)
        self._host_output = torch.zeros(step.slots, width, pin_memory=self._on_gpu)
        self._input = self._host_input.to(step.device)
        self._graphs: dict[int, Callable[[], Tensor]] = {}

    @torch.inference_mode()
    def capture(self, sizes: Sequence[int]) -> None:
        """Largest first and in one pool, so that the graphs share their working memory."""
        with on_device(self.step.device):
            pool = torch.cuda.graph_pool_handle()
            for size in sorted(sizes, reverse=True):
                self._graphs[size] = captured(partial(self.step, self._input[:size], None), pool)

    @property
    def uses_graphs(self) -> bool:
        return bool(self._graphs)

    def upload(self, rows: Sequence[Row]) -> Tensor:
        count = len(rows)
        pack(rows, self._host_input[:count].numpy())
        if self._on_gpu:
            self._input[:count].copy_(self._host_input[:count], non_blocking=True)
        return self._input[:count]

    @torch.inference_mode()
    def run(self, rows: Sequence[Row]) -> Samples:
        """For each row its audio, then its text token and codes."""
        count = len(rows)
        size = min((size for size in self._graphs if size >= count), default=None)
        with on_device(self.step.device):
            if size is None:
                output = self.step(self.upload(rows), rows)
            else:
                self.upload([*rows, *[Row()] * (size - count)])
                output = self._graphs[size]()
            self._host_output[:count].copy_(output[:count], non_blocking=True)
            if self._on_gpu:
                torch.cuda.current_stream().synchronize()
        return self._host_output[:count].numpy().copy()
