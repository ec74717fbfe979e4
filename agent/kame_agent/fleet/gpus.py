"""Which engine processes a machine should run. Finding out takes no CUDA context, and no torch."""

import os
import re
import subprocess
from dataclasses import dataclass
from itertools import takewhile

from kame_agent.settings import Settings
from kame_engine.errors import KameError

VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Placement:
    device: str | None
    gpu: str | None = None
    """The only GPU that the process sees, so that it takes no memory on the others."""


def placements(settings: Settings) -> list[Placement]:
    """One for each device that the settings name, or else for each GPU. Never empty."""
    named = (settings.device or "").replace(",", " ").split()
    gpus = [] if settings.model_name in ("cpu", "echo") or set(named) == {"cpu"} else _gpus()
    if not named:
        return [Placement(None, gpu) for gpu in gpus] or [Placement(None)]
    chosen = [_place(name, gpus) for name in named]
    taken = [each.gpu for each in chosen if each.gpu]
    if len(set(taken)) < len(taken):
        raise KameError(f"--device {settings.device} names a GPU twice. One engine uses all of a GPU; name each once.")
    return chosen


def _place(name: str, gpus: list[str]) -> Placement:
    if not (gpus and (match := re.fullmatch(r"cuda(?::(\d+))?", name))):
        return Placement(name)  # If it is no device, the engine says so.
    if (index := int(match[1] or 0)) >= len(gpus):
        raise KameError(f"There is no {name}: the last GPU is cuda:{len(gpus) - 1}. Check --device and {VISIBLE}.")
    return Placement("cuda", gpus[index])


def _gpus() -> list[str]:
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        present = subprocess.run(query, capture_output=True, check=True, text=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
    if (visible := os.environ.get(VISIBLE)) is None:
        return present

    def exists(name: str) -> bool:
        return int(name) < len(present) if name.isdecimal() else name.startswith(("GPU-", "MIG-"))

    # CUDA too reads the list only as far as the first name that is no device's.
    return list(takewhile(exists, (name.strip() for name in visible.split(","))))
