"""Triton: attention over each slot's ring, in place and only as far as it is filled.

One launch rotates and stores, one attends, and a third joins the parts if the context was split.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kame_engine.kernels.quantize import LEAST_SCALE
from kame_engine.kernels.ring import Ring, Window

WANTED_PROGRAMS = 1024
"""Enough to keep every multiprocessor of a large GPU busy, with loads in flight."""
LEAST_SPLIT_ENTRIES = 128
_LEAST_SCALE = tl.constexpr(LEAST_SCALE)
_QUERY_ROWS = tl.constexpr(16)  # The smallest tile that the matrix units take.
_NO_SCORE = tl.constexpr(-1e30)  # Finite, so that an empty part gives no NaN.


@triton.jit
def _ring_index(position, CONTEXT: tl.constexpr, SINKS: tl.constexpr):
    return tl.where(position < CONTEXT, position, SINKS + (position - SINKS) % (CONTEXT - SINKS))


@triton.jit
def _rotated(vector, rotation, dims, inside):
    cosine = tl.load(rotation + (dims & -2), inside, other=0.0)
    sine = tl.load(rotation + (dims | 1), inside, other=0.0)
    own = tl.load(vector + dims, inside, other=0.0).to(tl.float32)
    partner = tl.load(vector + (dims ^ 1), inside, other=0.0).to(tl.float32)
    return own * cosine + partner * tl.where(dims % 2 == 0, -sine, sine)


@triton.jit
def _store_entry(entries, scales, entry, vector, dims, inside, DIM: tl.constexpr):
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(vector)) / 127, _LEAST_SCALE)
        tl.store(scales + entry, scale)
        vector = tl.floor(vector / scale + 0.5)
    tl.store(entries + entry * DIM + dims, vector.to(entries.dtype.element_ty), inside)


@triton.jit
def _rotate_and_store(
    qkv, rotation, queries, entries, scales, slots, steps,
    HEADS: tl.constexpr, DIM: tl.constexpr, CONTEXT: tl.constexpr, SINKS: tl.constexpr, POSITIONS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    token, head, tokens = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    step = tl.load(steps + token // POSITIONS)
    if step >= 0:
        dims = tl.arange(0, BLOCK_DIM)
        inside = dims < DIM
        query = qkv + (token * 3 * HEADS + head) * DIM
        for variant in tl.static_range(2 if SINKS > 0 else 1):
            at = variant * tokens + token
            rotated = _rotated(query, rotation + at * DIM, dims, inside)
            tl.store(queries + (at * HEADS + head) * DIM + dims, rotated.to(queries.dtype.element_ty), inside)
        key = _rotated(query + HEADS * DIM, rotation + token * DIM, dims, inside)
        value = tl.load(query + 2 * HEADS * DIM + dims, inside, other=0.0).to(tl.float32)
        slot = tl.load(slots + token // POSITIONS).to(tl.int64)
        entry = (slot * 2 * HEADS + head) * CONTEXT + _ring_index(step * POSITIONS + token % POSITIONS, CONTEXT, SINKS)
        _store_entry(entries, scales, entry, key, dims, inside, DIM)
        _store_entry(entries, scales, entry + HEADS * CONTEXT, value, dims, inside, DIM)


@triton.jit
def _attend_part(
    queries, entries, scales, slots, steps, output, log_weights,
    HEADS: tl.constexpr, DIM: tl.constexpr, CONTEXT: tl.constexpr, SINKS: tl.constexpr, POSITIONS: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    row, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    step = tl.load(steps + row)
    filled = tl.maximum(tl.minimum((step + 1) * POSITIONS, CONTEXT), 0).to(tl.int32)
    # Parts share what is filled, not the context, so that a young call keeps as many programs busy.
    span = tl.cdiv(tl.cdiv(tl.maximum(filled - SINKS, 0), SPLITS), BLOCK) * BLOCK
    start = SINKS + part * span
    stop = tl.minimum(start + span, filled)
    query_row = row
    if SINKS > 0:
        pinned = part == SPLITS
        start = tl.where(pinned, 0, start)
        stop = tl.where(pinned, tl.minimum(filled, SINKS), stop)
        query_row = tl.where(pinned, row + tl.num_programs(0), row)

    offsets, dims = tl.arange(0, _QUERY_ROWS), tl.arange(0, BLOCK_DIM)
    inside = (dims < DIM)[None, :]
    asked = (offsets < POSITIONS)[:, None] & inside
    query_at = ((query_row * POSITIONS + offsets[:, None]) * HEADS + head) * DIM + dims[None, :]
    query = tl.load(queries + query_at, asked, other=0.0)
    first_key = (tl.load(slots + row).to(tl.int64) * 2 * HEADS + head) * CONTEXT
    keys = entries + first_key * DIM
    values = keys + HEADS * CONTEXT * DIM
    newest = (((step + 1) * POSITIONS - 1) % CONTEXT).to(tl.int32)

    peak = tl.full([_QUERY_ROWS], _NO_SCORE, tl.float32)
    total = tl.zeros([_QUERY_ROWS], tl.float32)
    mixed = tl.zeros([_QUERY_ROWS, BLOCK_DIM], tl.float32)
    for block in range(start, stop, BLOCK):
        index = block + tl.arange(0, BLOCK)
        present = index < stop
        at = index[:, None] * DIM + dims[None, :]
        key = tl.load(keys + at, present[:, None] & inside, other=0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * DIM**-0.5
        if scales is not None:
            scores *= tl.load(scales + first_key + index, present, other=0.0)[None, :]
        visible = present[None, :]
        if POSITIONS > 1:
            age = (newest - index + CONTEXT) % CONTEXT
            visible = visible & (age[None, :] >= POSITIONS - 1 - offsets[:, None])
        new_peak = tl.maximum(peak, tl.max(tl.where(visible, scores, _NO_SCORE), axis=1))
        weights = tl.exp(tl.where(visible, scores - new_peak[:, None], _NO_SCORE))
        fade = tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, axis=1)
        if scales is not None:
            weights *= tl.load(scales + first_key + HEADS * CONTEXT + index, present, other=0.0)[None, :]
        value = tl.load(values + at, present[:, None] & inside, other=0.0).to(query.dtype)
        mixed = tl.dot(weights.to(query.dtype), value, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    result = ((row * POSITIONS + offsets) * HEADS + head) * tl.num_programs(2) + part
    mixed /= total[:, None]
    tl.store(output + result[:, None] * DIM + dims[None, :], mixed.to(output.dtype.element_ty), asked)
    if log_weights is not None:
        tl.store(log_weights + result, peak + tl.log(total), offsets < POSITIONS)


@triton.jit
def _join_parts(
    partial, log_weights, output,
    DIM: tl.constexpr, PARTS: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_PARTS: tl.constexpr,
):  # fmt: skip
    result = tl.program_id(0)
    parts, dims = tl.arange(0, BLOCK_PARTS), tl.arange(0, BLOCK_DIM)
    logs = tl.load(log_weights + result * PARTS + parts, parts < PARTS, other=_NO_SCORE)
    weights = tl.exp(logs - tl.max(logs))
    inside = (parts < PARTS)[:, None] & (dims < DIM)[None, :]
    values = tl.load(partial + (result * PARTS + parts[:, None]) * DIM + dims[None, :], inside, other=0.0)
    joined = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(output + result * DIM + dims, joined.to(output.dtype.element_ty), dims < DIM)


def split_count(programs: int, context: int) -> int:
    """A power of two, so that few variants are compiled."""
    splits = 1
    while programs * splits < WANTED_PROGRAMS and context >= 2 * splits * LEAST_SPLIT_ENTRIES:
        splits *= 2
    return splits


def attend(qkv: Tensor, ring: Ring, window: Window) -> Tensor:
    heads, context, dim = ring.entries.shape[2:]
    variants, rows, positions = window.rotation.shape[:3]
    tokens, block_dim = rows * positions, max(16, triton.next_power_of_2(dim))
    cache = (ring.entries, ring.scales, window.slots, window.steps)
    shape = (heads, dim, context, ring.sinks, positions, block_dim)

    queries = qkv.new_empty(variants, tokens, heads, dim)
    _rotate_and_store[tokens, heads](qkv, window.rotation, queries, *cache, *shape, num_warps=1)

    splits = split_count(rows * heads, context)
    parts = splits + bool(ring.sinks)
    output = partial = qkv.new_empty(tokens, heads * dim)
    log_weights = None
    if parts > 1:
        partial = qkv.new_empty(tokens, heads, parts, dim, dtype=torch.float32)
        log_weights = partial.new_empty(tokens, heads, parts)
    block = 32 if qkv.dtype == torch.float32 else 64
    _attend_part[rows, heads, parts](queries, *cache, partial, log_weights, *shape, block, splits, num_stages=3)
    if parts > 1:
        _join_parts[(tokens * heads,)](
            partial, log_weights, output, dim, parts, block_dim, triton.next_power_of_2(parts), num_warps=2
        )
    return output
