"""The published implementations' outputs, stage by stage."""

import json

import pytest
import torch
from safetensors.torch import load_file

from kame_engine.text.tokenizer import SentencePieces
from tests.support import REFERENCE
from tests.support.engine import assert_case, case_hints, load, read_frames, relative_error, trace

CASES = ["kame", "moshi", "lora", "hibiki", "relay"]


def load_case(case, **options):
    guidance = json.loads((REFERENCE / case / "case.json").read_text())["cfg_coef"]
    return load(REFERENCE / case / "model", cfg_coef=guidance, **options)


@pytest.mark.parametrize("case", CASES)
def test_audio_and_text(case):
    assert_case(load_case(case), case)


@pytest.mark.parametrize("case", CASES)
def test_codes_logits_and_tokens(case):
    frames = read_frames(REFERENCE / case / "input.wav")
    tokenizer = SentencePieces(REFERENCE / case / "model" / "tokenizer.model")
    oracle = [3] * len(frames)
    for start, text in case_hints(case).items():
        oracle[start:] = [tokenizer.size, *tokenizer.encode(text), *[3] * len(frames)]

    ours = trace(load_case(case), frames, oracle)

    expected = load_file(REFERENCE / case / "expected.safetensors")
    assert torch.equal(ours.codes, expected["user_codes"].long())
    assert torch.equal(ours.tokens, expected["tokens"].long())
    assert relative_error(ours.text_logits, expected["text_logits"]) < 1e-4


def test_an_adapter_kept_apart_gives_the_same_call():
    assert_case(load_case("lora", fuse_lora=False), "lora")
