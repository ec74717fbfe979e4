"""Matrix products, each holding its weights in the form that its device reads fastest."""

import platform
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kame_engine.kernels import Kernels, twins

Linear = Callable[[Tensor], Tensor]
"""[rows, inputs] to [rows, outputs]."""

PACK_FROM_ELEMENTS = 4_096
"""A smaller product takes less time than a call into oneDNN."""


def dense(weight: Tensor, bias: Tensor | None = None) -> Linear:
    if _can_pack(weight):
        # Packed, a product of one or two rows streams its weights about twice as fast as through BLAS.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        product = torch.ops.mkldnn._linear_pointwise.default
        return lambda x: product(x, packed, bias, "none", [], "")
    return lambda x: functional.linear(x, weight, bias)


def int8(weight: Tensor, kernels: Kernels) -> Linear:
    """Weights as bytes, with a float32 scale for each output."""
    quantized, scales = twins.quantize(weight)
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
