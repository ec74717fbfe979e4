"""Sampling noise: a hash of seed, frame, stream and token, so that it depends on nothing else in the batch."""

from typing import TypeVar

from torch import Tensor

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)
STREAM_STRIDE = 1 << 20
UNIFORM_BITS = 23
_MASK = 0xFFFFFFFF
_Integers = TypeVar("_Integers", int, Tensor)


def mix(x: _Integers) -> _Integers:
    """A bijection of 32 bits in which each input bit flips about half of the output."""
    x = ((x ^ (x >> 16)) * MULTIPLIERS[0]) & _MASK
    x = ((x ^ (x >> 15)) * MULTIPLIERS[1]) & _MASK
    return x ^ (x >> 15)


def noise_key(seed: int, step: int) -> int:
    """31 bits that stand for one frame of one call."""
    return mix(mix(mix(seed & _MASK) ^ (seed >> 32)) ^ (step & _MASK)) >> 1


def gumbel(keys: Tensor, stream: int, tokens: Tensor) -> Tensor:
    """Noise for `tokens` [rows, n]. Adding it to logits and taking the largest samples from their softmax."""
    bits = mix(mix(tokens + stream * STREAM_STRIDE) ^ keys[:, None]) >> (32 - UNIFORM_BITS)
    return ((bits + 0.5) * 2.0**-UNIFORM_BITS).log_().neg_().log_().neg_()
