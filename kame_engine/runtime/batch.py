"""A step's input, packed so that it reaches the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kame_engine.frames import FRAME_SAMPLES, Samples
from kame_engine.model.generator import Controls
from kame_engine.model.rows import IDLE, Rows


class Row(NamedTuple):
    """One call's part of a step. The defaults make a row that only pads a batch."""

    slot: int = 0
    position: int = IDLE
    oracle: int = 0
    noise_key: int = 0
    top_k: int = 1
    text_top_k: int = 1
    temperature: float = 0.0
    text_temperature: float = 0.0
    audio: Samples | None = None


_INTEGERS, _CONTROLS = 6, 8
PACKED_WIDTH = _CONTROLS + FRAME_SAMPLES


def pack(rows: Sequence[Row], packed: Samples) -> None:
    """Fill `packed` [len(rows), PACKED_WIDTH], with integers as their bits."""
    controls = np.array([row[:_CONTROLS] for row in rows], dtype=np.float64)
    packed[:, :_INTEGERS].view(np.int32)[:] = controls[:, :_INTEGERS]
    packed[:, _INTEGERS:_CONTROLS] = controls[:, _INTEGERS:]
    for target, row in zip(packed[:, _CONTROLS:], rows, strict=True):
        target[:] = 0 if row.audio is None else row.audio


@dataclass(frozen=True)
class Batch:
    rows: Rows
    controls: Controls
    audio: Tensor

    @classmethod
    def unpack(cls, packed: Tensor, host: Sequence[Row] | None) -> "Batch":
        # Each control in a tensor of its own: kernels are compiled for aligned addresses.
        slots, positions, oracle, noise_key, top_k, text_top_k = (
            column.long() for column in packed.view(torch.int32)[:, :_INTEGERS].unbind(1)
        )
        temperature, text_temperature = (column.clone() for column in packed[:, _INTEGERS:_CONTROLS].unbind(1))
        return cls(
            Rows(slots, positions, [(row.slot, row.position) for row in host] if host else None),
            Controls(oracle, noise_key, temperature, text_temperature, top_k, text_top_k),
            packed[:, _CONTROLS:],
        )
