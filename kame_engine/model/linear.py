"""Matrix products, each holding its weights in the form that its device reads fastest."""

import platform
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from kame_engine.kernels import Kernels
from kame_engine.kernels.quantize import quantize

Linear = Callable[[Tensor], Tensor]
"""[rows, inputs] to [rows, outputs]."""

PACK_FROM_ELEMENTS = 4_096
"""A smaller product takes less time than a call into oneDNN."""
PANEL_WIDTH, PANEL_ROWS, PANELS_FROM_ELEMENTS = 32, 3, 1 << 18
"""For up to three rows, BLAS reads a large matrix fastest as narrow panels, each in one piece."""


def dense(weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Linear:
    if _can_pack(weight):
        # Packed, a product of one or two rows streams its weights about twice as fast as through BLAS.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        product = torch.ops.mkldnn._linear_pointwise.default
        activation, approximation = ("gelu", "none") if gelu else ("none", "")
        return lambda x: product(x, packed, bias, activation, [], approximation)
    if gelu:
        return lambda x: functional.gelu(functional.linear(x, weight, bias))
    return lambda x: functional.linear(x, weight, bias)


def panelled(weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Linear:
    """Like `dense`, and a quarter faster for one call. Larger batches make a second copy of the weights."""
    outputs, inputs = weight.shape
    if not _can_pack(weight) or outputs % PANEL_WIDTH or weight.numel() < PANELS_FROM_ELEMENTS:
        return dense(weight, bias, gelu)
    panels = weight.view(-1, PANEL_WIDTH, inputs).mT.contiguous()
    for_many = cache(lambda: dense(panels.mT.reshape(outputs, inputs), bias, gelu))

    def product(x: Tensor) -> Tensor:
        if (rows := x.shape[0]) > PANEL_ROWS:
            return for_many()(x)
        y = torch.bmm(x.expand(panels.shape[0], -1, -1), panels).transpose(0, 1).reshape(rows, outputs)
        y = y if bias is None else y.add_(bias)
        return functional.gelu(y) if gelu else y

    return product


def int8(weight: Tensor, kernels: Kernels) -> Linear:
    """Weights as bytes, with a float32 scale for each output."""
    quantized, scales = quantize(weight)
    return lambda x: kernels.int8_linear(x, quantized, scales)


def adapted(base: Linear, up: Linear, down: Linear) -> Linear:
    return lambda x: base(x) + up(down(x))


def _can_pack(weight: Tensor) -> bool:
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= PACK_FROM_ELEMENTS
        and torch.backends.mkldnn.is_available()
        and platform.machine().lower() in ("x86_64", "amd64")
    )
