"""Triton: a product with int8 weights, which are widened on the chip so that only bytes are read."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["rows"])
def _int8_linear(
    x, weight, scales, output, rows,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    has_row, has_column = (row < rows)[:, None], (column < OUTPUTS)[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        inner = start + tl.arange(0, BLOCK_INPUTS)
        left = tl.load(x + row[:, None] * INPUTS + inner[None, :], has_row & (inner < INPUTS)[None, :], other=0.0)
        right = tl.load(weight + column[None, :] * INPUTS + inner[:, None], has_column & (inner < INPUTS)[:, None], 0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    total *= tl.load(scales + column[None, :], has_column, other=0.0)
    tl.store(output + row[:, None] * OUTPUTS + column[None, :], total.to(output.dtype.element_ty), has_row & has_column)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    rows, (outputs, inputs) = len(x), weight.shape
    output = x.new_empty(rows, outputs)
    block_rows, block_outputs, block_inputs = 16 if rows <= 32 else 64, 32, 256 // x.itemsize
    grid = triton.cdiv(rows, block_rows), triton.cdiv(outputs, block_outputs)
    _int8_linear[grid](
        x, weight, scales, output, rows, outputs, inputs, block_rows, block_outputs, block_inputs, num_stages=4
    )
    return output
