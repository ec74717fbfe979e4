"""Each kernel in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from kame_engine.kernels.noise import gumbel
from kame_engine.kernels.ring import Ring, Window

LEAST_SCALE = 1e-12


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`x + update`, and its norm, worked out in float32: layer norm with a bias, RMS norm without."""
    if update is not None:
        x = x + update
    if bias is None:
        normed = torch.rms_norm(x.float(), weight.shape, weight, eps)
    else:
        normed = torch.layer_norm(x.float(), weight.shape, weight, bias, eps)
    return x, normed.to(x.dtype)


def gate(x: Tensor) -> Tensor:
    switch, value = x.chunk(2, dim=1)
    return functional.silu(switch).mul_(value)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes, and a float32 scale for each vector along the last axis."""
    x = x.float()
    scales = (x.abs().amax(dim=-1) / 127).clamp_(min=LEAST_SCALE)
    return (x / scales[..., None]).add_(0.5).floor_().to(torch.int8), scales


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    # In float32, because the unscaled sums overflow float16.
    return functional.linear(x.float(), weight.float()).mul_(scales).to(x.dtype)


def attend(qkv: Tensor, ring: Ring, window: Window) -> Tensor:
    """Rotate queries and keys, store keys and values, and attend over each row's slot as far as it is filled.

    All of a step's positions are stored before any attends, so in a full ring the earlier ones see fewer entries.
    """
    assert window.host is not None
    heads, context, head_dim = ring.entries.shape[2:]
    rows, positions = window.rotation.shape[1:3]
    rotation = torch.view_as_complex(window.rotation)[:, :, :, None]
    rotated = qkv.to(torch.float32, copy=True).view(rows, positions, 3, heads, head_dim)
    pairs = torch.view_as_complex(rotated.view(rows, positions, 3, heads, -1, 2))
    sink_queries = torch.view_as_real(pairs[:, :, 0] * rotation[1]).flatten(3).transpose(1, 2) if ring.sinks else None
    pairs[:, :, :2].mul_(rotation[0, :, :, None])
    queries, new = rotated[:, :, 0].transpose(1, 2).to(qkv.dtype), rotated[:, :, 1:]
    new, new_scales = (new, None) if ring.scales is None else quantize(new)

    output = qkv.new_zeros(rows, positions, heads, head_dim)
    for row, (slot, step) in enumerate(window.host):
        if step < 0:
            continue
        indices = [ring.index(step * positions + offset) for offset in range(positions)]
        filled = min((step + 1) * positions, context)
        entries = ring.entries[slot, :, :, :filled]
        for offset, index in enumerate(indices):
            entries[:, :, index] = new[row, offset]
        if ring.scales is not None and new_scales is not None:
            scales = ring.scales[slot, :, :, :filled]
            scales[:, :, indices] = new_scales[row].permute(1, 2, 0)
            entries = (entries * scales[..., None]).to(qkv.dtype)
        keys, values = entries
        scores = torch.bmm(queries[row], keys.mT)
        if sink_queries is not None:
            scores[..., : ring.sinks] = torch.bmm(sink_queries[row].to(qkv.dtype), keys[:, : ring.sinks].mT)
        for offset in range(1, positions):
            scores[:, :offset, indices[offset]] = -torch.inf
        output[row] = torch.bmm(scores.mul_(head_dim**-0.5).softmax(dim=-1), values).transpose(0, 1)
    return output.view(rows * positions, -1)


def attend_depth(qkv: Tensor, cache: Tensor, step: int) -> Tensor:
    """Store this step's key and value in `cache` [rows, 2, heads, steps, head dim], and attend over those so far."""
    rows, _, heads, _, head_dim = cache.shape
    qkv = qkv.view(rows, 3, heads, 1, head_dim)
    cache[:, :, :, step : step + 1] = qkv[:, 1:]
    keys, values = cache[:, :, :, : step + 1].unbind(1)
    return functional.scaled_dot_product_attention(qkv[:, 0], keys, values).reshape(rows, -1)


def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, noise_key: Tensor, stream: int) -> Tensor:
    """A token for each row, from those that score at least its `top_k`th best. Temperature 0 takes the best."""
    logits = logits.float()
    vocabulary = logits.shape[1]
    # Reading the largest k saves a full sort, where reading is free.
    best = logits.topk(int(top_k.max()) if logits.is_cpu else vocabulary).values
    least = best.gather(1, top_k[:, None] - 1)
    noise = gumbel(noise_key, stream, torch.arange(vocabulary, device=logits.device)[None])
    return torch.addcmul(logits, temperature[:, None], noise).masked_fill_(logits < least, -torch.inf).argmax(dim=1)
