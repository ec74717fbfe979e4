"""Attention's memory: for each layer and slot, a ring of keys and values."""

from dataclasses import dataclass

import torch

from kame_engine.kernels import Kernels
from kame_engine.kernels.ring import Ring, Window
from kame_engine.model.config import TransformerConfig
from kame_engine.model.rows import Rows
from kame_engine.model.transformer import Attend


@dataclass(frozen=True)
class CacheSpec:
    transformer: TransformerConfig
    context: int
    max_period: float
    dtype: torch.dtype
    positions: int = 1
    """How many a step adds."""
    sinks: int = 0

    @property
    def bytes_per_slot(self) -> int:
        shape = self.transformer
        scale_bytes = 4 if self.dtype == torch.int8 else 0
        return shape.layers * 2 * shape.heads * self.context * (shape.head_dim * self.dtype.itemsize + scale_bytes)


class Cache:
    """Never cleared: a call reads only as far as it has written. On a CPU, only that much takes memory."""

    def __init__(self, spec: CacheSpec, slots: int, device: torch.device) -> None:
        self.spec = spec
        shape = spec.transformer
        entries = torch.empty(
            shape.layers, slots, 2, shape.heads, spec.context, shape.head_dim, dtype=spec.dtype, device=device
        )
        scales = torch.empty(entries.shape[:-1], device=device) if spec.dtype == torch.int8 else [None] * shape.layers
        self.rings = [Ring(*layer, spec.sinks) for layer in zip(entries, scales, strict=True)]
        # In float32, the angle of an hour-old position would be off by thousandths of a radian.
        pairs = torch.arange(0, shape.head_dim, 2, dtype=torch.float64, device=device)
        self._frequencies = spec.max_period ** (-pairs / shape.head_dim)
        self._offsets = torch.arange(spec.positions, device=device)

    def attention(self, rows: Rows, kernels: Kernels) -> Attend:
        """Attention for one step of `rows`, which also stores their keys and values."""
        positions = (rows.positions[:, None] * self.spec.positions + self._offsets)[None]
        if self.spec.sinks:
            # Pinned entries are seen as if just before the window, at a distance that the model was trained on.
            positions = torch.cat([positions, positions.clamp(max=self.spec.context - 1)])
        angles = positions[..., None] * self._frequencies
        rotation = torch.stack([angles.cos(), angles.sin()], dim=-1).float()
        window = Window(rows.slots, rows.positions, rotation, rows.host)
        return lambda layer, qkv: kernels.attend(qkv, self.rings[layer], window)

    def fill(self, slot: int) -> None:
        """Put noise in a slot, for a warm-up or a benchmark that starts in the middle of a call."""
        first = self.rings[0]
        if first.scales is None:
            first.entries[slot].normal_()
        else:
            first.entries[slot].random_(-127, 128)
        for ring in self.rings:
            ring.entries[slot] = first.entries[slot]
            if ring.scales is not None:
                ring.scales[slot] = 1 / 64
