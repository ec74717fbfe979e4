"""Triton: the residual addition fused with the norm that follows it, and the gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_norm(x, update, weight, bias, total, normed, eps, DIM: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < DIM
    at = tl.program_id(0) * DIM + columns
    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if update is not None:
        summed = (values + tl.load(update + at, inside, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, summed, inside)
        values = summed.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / DIM, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / DIM + eps) * tl.load(weight + columns, inside, other=0.0)
    if bias is not None:
        values += tl.load(bias + columns, inside, other=0.0)
    tl.store(normed + at, values.to(normed.dtype.element_ty), inside)


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    rows, dim = x.shape
    total, normed = x if update is None else torch.empty_like(x), torch.empty_like(x)
    block = triton.next_power_of_2(dim)
    _add_norm[(rows,)](x, update, weight, bias, total, normed, eps, dim, block, num_warps=8 if block > 2048 else 4)
    return total, normed


@triton.jit
def _gate(x, output, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    switch = tl.load(x + 2 * row * HIDDEN + columns, inside, other=0.0).to(tl.float32)
    value = tl.load(x + (2 * row + 1) * HIDDEN + columns, inside, other=0.0).to(tl.float32)
    tl.store(output + row * HIDDEN + columns, (switch * tl.sigmoid(switch) * value).to(output.dtype.element_ty), inside)


def gate(x: Tensor) -> Tensor:
    rows, hidden, block = len(x), x.shape[1] // 2, 1024
    output = x.new_empty(rows, hidden)
    _gate[rows, triton.cdiv(hidden, block)](x, output, hidden, block)
    return output
