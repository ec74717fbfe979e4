"""Decides, before any weights are fetched, in what form a model runs and how many calls its memory holds."""

import math
from dataclasses import dataclass, replace

import torch

from kame_engine.checkpoint.source import Checkpoint
from kame_engine.errors import KameError
from kame_engine.frames import FRAME_SAMPLES
from kame_engine.model.cache import CacheSpec
from kame_engine.model.config import LMConfig, MimiConfig
from kame_engine.model.layout import lm_layout, mimi_layout
from kame_engine.model.mimi import codec_cache
from kame_engine.options import ModelOptions
from kame_engine.runtime.devices import device_name, usual_dtype

GIB = 2**30
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
GPU_WORKSPACE_BYTES = GIB
"""For the libraries' handles, compiled kernels and graphs."""
_LIVE_ACTIVATIONS = 12
"""A row's working memory, in copies of Mimi's widest activation."""
_LEAST_USEFUL_CONTEXT = 250


class DoesNotFit(KameError):
    """The model and one call need more memory than the device has free."""


@dataclass(frozen=True)
class Plan:
    lm: LMConfig
    mimi: MimiConfig
    device: torch.device
    dtype: torch.dtype
    int8_weights: bool
    int8_cache: bool
    context: int
    sinks: int
    guidance: float
    free_bytes: int
    notice: str = ""
    """A lossy mode that was not asked for, and why."""

    @property
    def form(self) -> str:
        parts = [str(self.dtype).removeprefix("torch."), f"context {self.context}"]
        return ", ".join(parts + ["int8 weights"] * self.int8_weights + ["int8 cache"] * self.int8_cache)

    @property
    def cache(self) -> CacheSpec:
        dtype = torch.int8 if self.int8_cache else self.dtype
        return CacheSpec(self.lm.temporal, self.context, self.lm.max_period, dtype, sinks=self.sinks)

    @property
    def lm_matrix_bytes(self) -> int:
        return lm_layout(self.lm).elements(tables=False) * (1 if self.int8_weights else self.dtype.itemsize)

    @property
    def mimi_bytes(self) -> int:
        return 4 * mimi_layout(self.mimi, self.lm.codebooks).elements()

    @property
    def weight_bytes(self) -> int:
        return self.lm_matrix_bytes + lm_layout(self.lm).elements(tables=True) * self.dtype.itemsize + self.mimi_bytes

    @property
    def cache_bytes_per_call(self) -> int:
        """At its full context, which every admitted call can reach."""
        return self.cache.bytes_per_slot * (1 if self.guidance == 1 else 2) + 2 * codec_cache(self.mimi).bytes_per_slot

    @property
    def bytes_per_call(self) -> int:
        return self.cache_bytes_per_call + _LIVE_ACTIVATIONS * 4 * FRAME_SAMPLES * self.mimi.filters

    @property
    def fixed_bytes(self) -> int:
        # Loading holds one tensor in float32 and a working copy of it; later, a CPU holds Mimi in a second form.
        loading = 8 * max(math.prod(shape) for shape in lm_layout(self.lm).shapes.values())
        return self.weight_bytes + max(loading, GPU_WORKSPACE_BYTES if self.device.type == "cuda" else self.mimi_bytes)

    @property
    def calls_in_memory(self) -> int:
        return max((self.free_bytes - self.fixed_bytes) // self.bytes_per_call, 0)


def make_plan(checkpoint: Checkpoint, options: ModelOptions, device: torch.device, free_bytes: int) -> Plan:
    asked = _as_asked(checkpoint, options, device, free_bytes - options.reserve_bytes)
    calls = (options.max_calls if options.live else None) or 1
    if asked.calls_in_memory >= calls:
        return asked
    if device.type == "cuda" and not asked.calls_in_memory:
        for flags, plan in _int8_forms(asked):
            allowed = (options.kv_dtype is None or plan.int8_cache == asked.int8_cache) and (
                options.quantize is None or plan.int8_weights == asked.int8_weights
            )
            if allowed and plan.calls_in_memory >= calls:
                return replace(plan, notice=f"{_shortfall(asked, options.model, 1)} Using {flags}, which is lossy.")
    raise DoesNotFit(f"{_shortfall(asked, options.model, calls)} {_remedy(asked, calls)}")


def _as_asked(checkpoint: Checkpoint, options: ModelOptions, device: torch.device, free_bytes: int) -> Plan:
    config = checkpoint.lm_config
    for flag, value, choices in (
        ("--dtype", options.dtype, tuple(DTYPES)),
        ("--kv-dtype", options.kv_dtype, ("auto", "int8")),
        ("--quantize", options.quantize, ("none", "int8")),
    ):
        if value is not None and value not in choices:
            raise KameError(f"{flag} can't be {value!r}. Choose from: {', '.join(choices)}.")
    context = options.context or config.context
    if context > config.context:
        raise KameError(f"{options.model} was trained on {config.context} frames. Give a --context of that or less.")
    if not 0 <= options.sink_frames < context:
        raise KameError(f"--sink-frames must be less than the context, which is {context} frames.")
    guidance = checkpoint.generation.cfg_coef if options.cfg_coef is None else options.cfg_coef
    if guidance != 1 and config.conditioner is None:
        raise KameError(f"{options.model} has no conditioner to guide by. Leave out --cfg-coef.")
    stored_as_int8 = checkpoint.quantized and device.type == "cuda"
    return Plan(
        config,
        checkpoint.mimi_config,
        device,
        DTYPES[options.dtype] if options.dtype else usual_dtype(device),
        int8_weights=options.quantize == "int8" if options.quantize else stored_as_int8,
        int8_cache=options.kv_dtype == "int8",
        context=context,
        sinks=options.sink_frames,
        guidance=guidance,
        free_bytes=free_bytes,
    )


def _int8_forms(plan: Plan) -> list[tuple[str, Plan]]:
    return [
        ("--kv-dtype int8", replace(plan, int8_cache=True)),
        ("--quantize int8", replace(plan, int8_weights=True)),
        ("--quantize int8 --kv-dtype int8", replace(plan, int8_weights=True, int8_cache=True)),
    ]


def _shortfall(plan: Plan, model: str, calls: int) -> str:
    needed = plan.fixed_bytes + calls * plan.bytes_per_call
    return (
        f"{model} needs {needed / GIB:.1f} GiB of memory for {'one call' if calls == 1 else f'{calls} calls'}, "
        f"and {device_name(plan.device)} has {max(plan.free_bytes, 0) / GIB:.1f} GiB to spare."
    )


def _remedy(plan: Plan, calls: int) -> str:
    fewer = [f"--max-calls {plan.calls_in_memory}"] if plan.calls_in_memory else []
    forms = _int8_forms(plan)
    if plan.dtype == torch.float32:
        half = replace(plan, dtype=torch.bfloat16)
        forms = [
            ("--dtype bfloat16", half),
            *((f"--dtype bfloat16 {flags}", form) for flags, form in _int8_forms(half)),
        ]
    flags, smallest = forms[-1]
    while (context := smallest.context // 2) >= _LEAST_USEFUL_CONTEXT:
        smallest = replace(smallest, context=context)
        forms.append((f"{flags} --context {context}", smallest))
    fitting = fewer + [flags for flags, form in forms if form.calls_in_memory >= calls][:1]
    if not fitting:
        return "Free some memory, use a larger GPU, or give --model cpu."
    return f"It would fit with {', or with '.join(fitting)}."
