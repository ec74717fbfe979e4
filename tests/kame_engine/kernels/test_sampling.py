import pytest
import torch

from kame_engine.kernels import reference
from kame_engine.kernels.noise import noise_key


def controls(rows, temperature, top_k, device="cpu"):
    keys = torch.tensor([noise_key(5, step) for step in range(rows)], device=device)
    return torch.full((rows,), float(temperature), device=device), torch.full((rows,), top_k, device=device), keys


@pytest.mark.parametrize(
    ("offset", "vocabulary", "stream"), [(0, 9000, 8), (-20, 300, 0)], ids=["two blocks", "negative"]
)
def test_kernel_matches_reference(fast, device, dtype, offset, vocabulary, stream):
    logits = (torch.randn(12, vocabulary, device=device) + offset).to(dtype)
    logits[::2, -1] += 4
    temperature = torch.tensor([0, 0.7, 5.0] * 4, device=device)
    top_k = torch.tensor([1, 2, 25, vocabulary] * 3, device=device)
    keys = controls(12, 1, 1, device)[2]
    arguments = (logits, temperature, top_k, keys, stream)
    assert torch.equal(fast.sample(*arguments), reference.sample(*arguments))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_still_gives_a_token(fast, device):
    logits = torch.full((1, 300), torch.nan, device=device)
    for sample in (fast.sample, reference.sample):
        assert 0 <= sample(logits, *controls(1, 0.8, 25, device), 0) < 300


def test_tokens_follow_the_softmax_of_the_top_k():
    logits = torch.tensor([1.0, -1.0, 2.0, 0.5, 0.0, 1.5])
    tokens = reference.sample(logits.expand(20_000, -1), *controls(20_000, 0.8, 4), 0)
    expected = (logits / 0.8).masked_fill(logits < 0.5, -torch.inf).softmax(0)
    shares = tokens.bincount(minlength=6) / len(tokens)
    assert torch.equal(shares > 0, expected > 0)
    assert (shares - expected).abs().max() < 0.01


def test_streams_and_frames_draw_apart():
    flat = torch.zeros(4000, 10)
    text, audio = (reference.sample(flat, *controls(4000, 1, 10), stream) for stream in (0, 1))
    assert (text == audio).float().mean() == pytest.approx(0.1, abs=0.02)
    assert (text[1:] == text[:-1]).float().mean() == pytest.approx(0.1, abs=0.02)


def test_all_of_a_seed_counts():
    assert len({noise_key(seed, 0) for seed in (0, 1, 2**32, 2**62)}) == 4
