"""From options to a warmed-up speaker."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kame_engine.checkpoint import seeded
from kame_engine.checkpoint.published import PublishedCheckpoint
from kame_engine.checkpoint.source import Checkpoint, Contents
from kame_engine.errors import KameError
from kame_engine.frames import FRAME_SECONDS
from kame_engine.kernels import Kernels, triton_kernels
from kame_engine.model.builder import Builder
from kame_engine.model.generator import Generator
from kame_engine.model.lm import ORACLE_TABLE, LanguageModel
from kame_engine.model.mimi import Mimi
from kame_engine.options import ModelOptions
from kame_engine.protocol import Capabilities, Progress
from kame_engine.runtime.devices import choose_device, device_name, free_bytes
from kame_engine.runtime.plan import GIB, GPU_WORKSPACE_BYTES, DoesNotFit, Plan, make_plan
from kame_engine.runtime.runner import Runner, on_device
from kame_engine.runtime.speaker import ModelSpeaker
from kame_engine.runtime.step import Step
from kame_engine.runtime.warmup import Rehearsal
from kame_engine.threads import on_own_thread

log = logging.getLogger(__name__)

MOST_CALLS = {"cpu": 32, "cuda": 256}
"""Unless `max_calls` asks for more."""
_ONE_THREAD_BELOW_BYTES = 16 << 20

Report = Callable[[Progress], None]


def _ignore(progress: Progress) -> None:
    pass


@dataclass(frozen=True)
class Blueprint:
    """A checkpoint and the form that it will take on its device. No weights have been fetched yet."""

    options: ModelOptions
    checkpoint: Checkpoint
    plan: Plan

    @classmethod
    def draw(cls, options: ModelOptions, report: Report = _ignore) -> "Blueprint":
        device = choose_device(options.device)
        checkpoint: Checkpoint
        if options.model.startswith(seeded.PREFIX):
            parts = (options.moshi_weight, options.mimi_weight, options.tokenizer, options.config_path)
            if any(parts) or options.lora_weight:
                raise KameError(f"{options.model} takes no files. Give a folder or a hub name as --model.")
            checkpoint = seeded.SeededCheckpoint(options.model, device)
        else:
            checkpoint = PublishedCheckpoint(options, report)
        return cls(options, checkpoint, make_plan(checkpoint, options, device, free_bytes(device)))

    def open(self) -> Contents:
        """Fetch and check the files, and say what is about to run."""
        plan = self.plan
        if plan.notice:
            log.warning("%s", plan.notice)
        contents = self.checkpoint.open()
        if plan.device.type == "cpu" and plan.weight_bytes < _ONE_THREAD_BELOW_BYTES:
            torch.set_num_threads(1)  # Waking a second thread would cost more than any product here.
        sizes = f"{plan.weight_bytes / GIB:.2f} GiB of weights, and {plan.bytes_per_call / GIB:.2f} GiB for each call"
        log.info("Loading %s (%s) on %s: %s", self.options.model, plan.form, device_name(plan.device), sizes)
        return contents

    def build(self, contents: Contents, kernels: Kernels | None = None) -> tuple[Mimi, Generator]:
        plan = self.plan
        kernels = kernels or _kernels_for(plan.device)
        builder = Builder(
            contents.lm, plan.device, plan.dtype, kernels, plan.int8_weights, contents.adapter, self.options.fuse_lora
        )
        generator = Generator(LanguageModel(plan.lm, builder), plan.cache, plan.guidance)
        mimi = Mimi(
            plan.mimi, plan.lm.codebooks, Builder(contents.mimi, plan.device, torch.float32, kernels, panels=True)
        )
        if plan.device.type == "cuda":
            torch.cuda.empty_cache()
        return mimi, generator

    def runner(self, contents: Contents) -> Runner:
        """The models, with state for as many calls as may be admitted."""
        plan, options, models = self.plan, self.options, self.build(contents)
        slots = min(plan.calls_in_memory, options.max_calls or MOST_CALLS[plan.device.type])
        if plan.device.type == "cuda" and not (options.live and options.max_calls):
            # The allocator may have left gaps between the weights, which the plan can't foresee.
            left = free_bytes(plan.device) - options.reserve_bytes - GPU_WORKSPACE_BYTES
            slots = max(min(slots, left // plan.bytes_per_call), 1)
        return Runner(Step(*models, slots))

    def speaker(self, runner: Runner, contents: Contents, slots: int) -> ModelSpeaker:
        delay_frames = self.plan.lm.first_output_step - 1
        capabilities = Capabilities(self.options.model, "duplex", ORACLE_TABLE in contents.lm, delay_frames)
        return ModelSpeaker(runner, contents.tokenizer, self.checkpoint.generation, capabilities, slots)


def load_model(options: ModelOptions, report: Report = _ignore) -> ModelSpeaker:
    """Fetch, check, load and warm up a model, for `Engine` to step. Raises `KameError` for what a user can mend."""
    return on_own_thread(lambda: _load(options, report)).result()


def _load(options: ModelOptions, report: Report) -> ModelSpeaker:
    blueprint = Blueprint.draw(options, report)
    contents, device = blueprint.open(), blueprint.plan.device
    try:
        with on_device(device):
            report(Progress(f"Loading {options.model}"))
            runner = blueprint.runner(contents)
            report(Progress("Warming up"))
            return blueprint.speaker(runner, contents, _warm_up(runner, options))
    except torch.OutOfMemoryError:
        raise KameError(
            f"{device_name(device)} ran out of memory. Stop other programs on it, or lower --max-calls."
        ) from None


def gpu_shortfall(options: ModelOptions) -> str | None:
    """Why no GPU can run the model, or None if one can, in int8 if need be."""
    if choose_device(options.device).type != "cuda":
        return "--device is cpu." if options.device else "PyTorch sees no CUDA GPU."
    try:
        Blueprint.draw(options)
    except DoesNotFit as error:
        return str(error)
    return None


def _kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        try:
            return triton_kernels()
        except ImportError:
            log.warning("Triton is not installed, so the step runs without kernels or CUDA graphs, and much slower")
    return Kernels()


def _warm_up(runner: Runner, options: ModelOptions) -> int:
    """Returns how many calls to admit."""
    rehearsal, slots = Rehearsal(runner), runner.step.slots
    if options.live or runner.step.device.type == "cuda":
        rehearsal.prepare()
    if not options.live:
        return slots
    full = runner.step.config.context
    calls = options.max_calls or rehearsal.calls_in_time(full)
    seconds = rehearsal.seconds(calls, full)
    limit = "--max-calls" if options.max_calls else "step time" if calls < slots else "memory and the default limit"
    log.info("Capacity is %d, set by %s; a step of that many full calls takes %.0f ms", calls, limit, 1e3 * seconds)
    if seconds > FRAME_SECONDS:
        log.warning(
            "This is slower than real time (%.0f ms for each 80 ms of audio), so live calls will break up. %s",
            1e3 * seconds,
            "Lower --max-calls." if calls > 1 else "Use a faster GPU, or --model cpu.",
        )
    return calls
