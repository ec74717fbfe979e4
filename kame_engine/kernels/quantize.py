"""Int8, as weights and caches store it."""

import torch
from torch import Tensor

LEAST_SCALE = 1e-12


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes, and a float32 scale for each vector along the last axis."""
    x = x.float()
    scales = (x.abs().amax(dim=-1) / 127).clamp_(min=LEAST_SCALE)
    return (x / scales[..., None]).add_(0.5).floor_().to(torch.int8), scales
