"""Each kernel in plain PyTorch, but for attention over a ring, which is in ring.py."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from kame_engine.kernels.noise import gumbel


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`x + update`, and its norm, worked out in float32: layer norm with a bias, RMS norm without."""
    if update is not None:
        x = x + update
    wide = x if x.dtype == torch.float32 else x.float()
    if bias is None:
        # On a CPU, the built-in RMS norm takes three times as many operations.
        zero, least_length = _constant(0, x.device), _constant((len(weight) * eps) ** 0.5, x.device)
        length = torch.linalg.vector_norm(wide, dim=1, keepdim=True).hypot_(least_length)
        normed = torch.addcdiv(zero, wide * weight, length, value=len(weight) ** 0.5)
    else:
        normed = torch.layer_norm(wide, weight.shape, weight, bias, eps)
    return x, normed if wide is x else normed.to(x.dtype)


@cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def gate(x: Tensor) -> Tensor:
    switch, value = x.chunk(2, dim=1)
    return functional.silu(switch).mul_(value)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    # In float32, because the unscaled sums overflow float16.
    return functional.linear(x.float(), weight.float()).mul_(scales).to(x.dtype)


def attend_depth(qkv: Tensor, cache: Tensor, step: int) -> Tensor:
    """Store this step's key and value in `cache` [rows, 2, heads, steps, head dim], and attend over those so far."""
    rows, _, heads, _, head_dim = cache.shape
    query, new = qkv.view(rows, 3, heads, 1, head_dim).split_with_sizes((1, 2), dim=1)
    cache.narrow(3, step, 1).copy_(new)
    keys, values = cache.narrow(3, 0, step + 1).unbind(1)
    return functional.scaled_dot_product_attention(query.squeeze(1), keys, values).reshape(rows, -1)


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, noise_key: Tensor, stream: int) -> Tensor:
    """A token for each row, from those that score at least its `top_k`th best. Temperature 0 takes the best."""
    logits = logits.float()
    vocabulary = logits.shape[1]
    # Reading the largest k saves a full sort, where reading is free.
    best = logits.topk(max(top_k.tolist()) if logits.is_cpu else vocabulary).values
    least = best.gather(1, top_k[:, None] - 1)
    noise = gumbel(noise_key, stream, vocabulary)
    return torch.addcmul(logits, temperature[:, None], noise).masked_fill_(logits < least, -torch.inf).argmax(dim=1)
