"""Triton: top-k, noise and the choice of a token in one launch, without a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kame_engine.kernels import noise

_FIRST, _SECOND = (tl.constexpr(multiplier) for multiplier in noise.MULTIPLIERS)
_UNIFORM_BITS = tl.constexpr(noise.UNIFORM_BITS)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * _FIRST
    x = (x ^ (x >> 15)) * _SECOND
    return x ^ (x >> 15)


@triton.jit(do_not_specialize=["first_counter"])
def _sample(
    logits, temperature, top_k, noise_key, output, first_counter,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    tokens = tl.arange(0, BLOCK)
    scores = tl.load(logits + row * VOCABULARY + tokens, tokens < VOCABULARY, other=-float("inf")).to(tl.float32)

    # As unsigned integers in the floats' order, the kth largest can be found one bit at a time.
    bits = scores.to(tl.int32, bitcast=True)
    ranks = (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)
    wanted = tl.load(top_k + row)
    least = tl.zeros([], tl.uint32)
    bit = tl.full([], 0x80000000, tl.uint32)
    for _ in range(BITS):
        least = tl.where(tl.sum((ranks >= (least | bit)).to(tl.int32)) >= wanted, least | bit, least)
        bit = bit >> 1

    hashed = _mix(_mix((tokens + first_counter).to(tl.uint32)) ^ tl.load(noise_key + row).to(tl.uint32))
    uniform = ((hashed >> (32 - _UNIFORM_BITS)).to(tl.float32) + 0.5) * 2.0**-_UNIFORM_BITS
    scores -= tl.load(temperature + row) * tl.log(-tl.log(uniform))
    chosen = tl.argmax(tl.where(ranks >= least, scores, -float("inf")), axis=0)
    # Even a row of NaN must give a token that the next look-up can take.
    tl.store(output + row, tl.minimum(chosen, VOCABULARY - 1).to(tl.int64))


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, noise_key: Tensor, stream: int) -> Tensor:
    rows, vocabulary = logits.shape
    output = logits.new_empty(rows, dtype=torch.long)
    block = triton.next_power_of_2(vocabulary)
    bits = 16 if logits.dtype == torch.bfloat16 else 32
    _sample[(rows,)](
        logits, temperature, top_k, noise_key, output, stream * noise.STREAM_STRIDE, vocabulary, block, bits,
        num_warps=16 if block > 4096 else 4,
    )  # fmt: skip
    return output
