"""Triton: the depth transformer's cache write and attention, in one launch."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["step"])
def _attend_depth(
    qkv, cache, output, step,
    HEADS: tl.constexpr, STEPS: tl.constexpr, DIM: tl.constexpr, BLOCK_STEPS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    steps, dims = tl.arange(0, BLOCK_STEPS), tl.arange(0, BLOCK_DIM)
    inside = dims < DIM
    source = qkv + (row * 3 * HEADS + head) * DIM + dims
    query = tl.load(source, inside, other=0.0).to(tl.float32)
    key = tl.load(source + HEADS * DIM, inside, other=0.0)
    value = tl.load(source + 2 * HEADS * DIM, inside, other=0.0)
    keys = cache + (row * 2 * HEADS + head) * STEPS * DIM
    values = keys + HEADS * STEPS * DIM
    tl.store(keys + step * DIM + dims, key, inside)
    tl.store(values + step * DIM + dims, value, inside)

    # The newest entry comes from registers: another thread's store may not be visible yet.
    at = steps[:, None] * DIM + dims[None, :]
    earlier, newest = (steps < step)[:, None] & inside[None, :], (steps == step)[:, None]
    all_keys = tl.where(newest, key[None, :], tl.load(keys + at, earlier, other=0.0)).to(tl.float32)
    all_values = tl.where(newest, value[None, :], tl.load(values + at, earlier, other=0.0)).to(tl.float32)
    scores = tl.where(steps <= step, tl.sum(all_keys * query[None, :], axis=1) * DIM**-0.5, -float("inf"))
    weights = tl.exp(scores - tl.max(scores))
    mixed = tl.sum(all_values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(output + (row * HEADS + head) * DIM + dims, mixed.to(output.dtype.element_ty), inside)


def attend_depth(qkv: Tensor, cache: Tensor, step: int) -> Tensor:
    rows, _, heads, steps, dim = cache.shape
    output = qkv.new_empty(rows, heads * dim)
    blocks = triton.next_power_of_2(steps), triton.next_power_of_2(dim)
    _attend_depth[rows, heads](qkv, cache, output, step, heads, steps, dim, *blocks, num_warps=1)
    return output
