import logging
from dataclasses import replace

import pytest
import torch

from kame_engine.checkpoint.seeded import SeededCheckpoint
from kame_engine.errors import KameError
from kame_engine.options import ModelOptions
from kame_engine.runtime import load as loading
from kame_engine.runtime.plan import GIB, DoesNotFit, make_plan
from kame_engine.runtime.warmup import Rehearsal
from tests.support.engine import load

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CHECKPOINT = SeededCheckpoint("random:7b", CPU)


@pytest.fixture
def card(monkeypatch):
    """Plans for a card with this many GiB free. Planning only asks a card its name and its generation."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "the card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return lambda free, **options: make_plan(CHECKPOINT, ModelOptions("kame", **options), GPU, int(free * GIB))


def test_an_80_gb_card_holds_40_full_calls_or_80_in_int8(card):
    lossless = card(78.5)
    assert (lossless.dtype, lossless.int8_weights, lossless.int8_cache) == (torch.bfloat16, False, False)
    assert lossless.cache.bytes_per_slot == 2 * 32 * 4096 * 3000 * 2
    assert lossless.calls_in_memory >= 40
    assert card(78.5, kv_dtype="int8").calls_in_memory >= 80


@pytest.mark.parametrize("free", [11.3, 15.3])
def test_a_small_card_gets_int8_and_is_told(card, free):
    plan = card(free)
    assert plan.int8_weights
    assert plan.calls_in_memory >= 1
    assert "--quantize int8" in plan.notice


def test_lossy_modes_are_not_chosen_against_the_flags_or_for_more_calls(card):
    with pytest.raises(DoesNotFit, match="would fit with --quantize int8"):
        card(15.3, quantize="none")
    with pytest.raises(DoesNotFit, match=r"--max-calls 4\d, or with --kv-dtype int8"):
        card(78.5, max_calls=70)


def test_a_card_that_fits_nothing_says_so(card):
    with pytest.raises(DoesNotFit, match=r"needs 1\d\.\d GiB .* has 5\.0 GiB.*--model cpu"):
        card(5)


def test_a_shorter_context_and_reserved_memory_count(card):
    assert card(24, context=750).calls_in_memory > 3 * card(24).calls_in_memory
    assert card(24, reserve_bytes=3 * GIB).calls_in_memory == card(21).calls_in_memory


def test_recordings_take_what_memory_gives(card):
    assert card(24, max_calls=70, live=False) == card(24)


def test_a_cpu_is_told_what_would_fit_before_any_weights_are_read(monkeypatch):
    monkeypatch.setattr(loading, "free_bytes", lambda device: 20 * GIB)
    monkeypatch.setattr(SeededCheckpoint, "open", lambda self: pytest.fail("Weights were opened."))
    with pytest.raises(DoesNotFit, match=r"would fit with --dtype bfloat16\."):
        load("random:7b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 3001}, "trained on 3000"),
        ({"context": 10, "sink_frames": 10}, "--sink-frames"),
        ({"cfg_coef": 2.0}, "no conditioner"),
        ({"device": "tpu"}, "--device cpu"),
        ({"device": "cuda:99"}, "nvidia-smi"),
        ({"dtype": "int4"}, "Choose from"),
        ({"moshi_weight": "x.safetensors"}, "takes no files"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(KameError, match=message):
        load("random:tiny", **options)


@pytest.mark.parametrize(
    ("per_call", "max_calls", "capacity", "warned"),
    [(0.0052, None, 11, False), (0.0001, None, 32, False), (0.1, None, 1, True), (0.0052, 20, 20, True)],
)
def test_capacity_follows_step_time_unless_told(monkeypatch, caplog, per_call, max_calls, capacity, warned):
    monkeypatch.setattr(Rehearsal, "seconds", lambda self, calls, position: per_call * calls)
    with caplog.at_level(logging.WARNING):
        speaker = load("random:tiny", live=True, max_calls=max_calls)
    assert speaker.slots == capacity
    assert ("slower than real time" in caplog.text) == warned


def test_the_default_model_needs_a_gpu():
    assert loading.gpu_shortfall(replace(ModelOptions(), device="cpu")) == "--device is cpu."
