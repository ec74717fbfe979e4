"""Whether this machine can run the speaker: its GPU, its memory and the model's files."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache

from kame_agent.doctor.findings import Finding
from kame_agent.local.catalog import GIB
from kame_agent.settings import Settings
from kame_agent.speakers.choice import may_have_gpu
from kame_engine.errors import KameError
from kame_engine.memory import free_host_bytes
from kame_engine.options import DEFAULT_MODEL

HOST_BYTES = 2 * GIB
"""Roughly what the server, the CPU voice and the default local models take together."""
NO_TORCH = (
    "PyTorch is not installed. Add it with `pip install torch`, or give --model cpu, or --engine for one elsewhere."
)


def is_checkpoint(model: str | None) -> bool:
    return model not in (None, "cpu", "echo")


def check_gpu(names: list[str]) -> Finding:
    """`names` are those of --device."""
    if set(names) == {"cpu"}:
        return Finding("ok", "None is used, since --device is cpu.")
    if not names and not may_have_gpu():
        return Finding("warn", f"There is none. {DEFAULT_MODEL} needs an NVIDIA GPU, here or behind --engine.")
    if not find_spec("torch"):
        return Finding("warn", NO_TORCH)
    import torch

    from kame_engine.runtime.devices import choose_device, describe_hardware, free_bytes

    devices = [choose_device(name) for name in names] or [choose_device(None)]
    if devices[0].type != "cuda":
        remedy = "Check the driver with nvidia-smi" if torch.version.cuda else "Install a CUDA build from pytorch.org"
        return Finding("warn", f"There is a driver, but torch {torch.__version__} sees no GPU. {remedy}.")
    found = " ".join(f"{describe_hardware(each)}, with {free_bytes(each) / GIB:.1f} GiB free." for each in devices)
    if not find_spec("triton"):
        return Finding("warn", f"{found} Without Triton it is much slower: `pip install triton`.")
    return Finding("ok", found)


def check_memory() -> Finding:
    found = f"{(free := free_host_bytes()) / GIB:.1f} GiB is free."
    if free < HOST_BYTES:
        remedy = "Stop other programs, or use remote providers for --stt and --llm."
        return Finding("warn", f"{found} The local models need about {HOST_BYTES // GIB}. {remedy}")
    return Finding("ok", found)


def check_model(settings: Settings, model: str) -> Finding:
    """It fetches a checkpoint's configuration but not its weights."""
    if model == "echo":
        return Finding("ok", "echo needs no files.")
    if model == "cpu":
        from kame_agent.local.voice import Voice

        voice = Voice(settings.voice, settings.language, lambda progress: None)
        return Finding("ok", f"The CPU voice, with {voice.name}.")
    if not find_spec("torch"):
        raise KameError(NO_TORCH)
    from kame_engine.runtime.devices import device_name
    from kame_engine.runtime.load import Blueprint

    plan = Blueprint.draw(settings.model_options(model)).plan
    found = (
        f"{model} ({plan.form}) fits on {device_name(plan.device)}. Calls that memory holds: {plan.calls_in_memory}."
    )
    standard = model == DEFAULT_MODEL and not settings.moshi_weight
    if standard and not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
        require_disk(plan.weight_bytes, model)
        found += " The first start downloads it."
    return Finding("warn", f"{found} {plan.notice}") if plan.notice else Finding("ok", found)


def require_disk(needed: int, model: str) -> None:
    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if free < needed:
        raise KameError(
            f"{model} needs at least {needed / GIB:.1f} GiB of disk, and {cache} has {free / GIB:.1f}."
            " Free some, or set HF_HOME to another folder."
        )
