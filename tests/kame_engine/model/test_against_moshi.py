"""Checkpoints of other shapes, written and run by the `moshi` package, and a trained one where there is one."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from kame_engine.checkpoint.seeded import SeededWeights
from tests.support import REFERENCE
from tests.support.engine import copy_model, edit_json, load, noise_frames, read_frames, relative_error, trace
from tests.support.published import moshi_trace, require_package

SHAPES = {
    "odd widths": (
        {"dim": 72, "num_heads": 3, "num_layers": 3, "hidden_scale": 4, "depformer_dim": 30, "depformer_num_heads": 2},
        {"seanet": {"n_filters": 6, "n_residual_layers": 2, "kernel_size": 5}, "transformer": {"context": 7}},
    ),
    "uneven streams and delays": (
        {"n_q": 10, "dep_q": 4, "delays": [1, 0, 3, 2, 1, 0, 2, 1, 3, 0, 1], "context": 5, "max_period": 500.0},
        {"seanet": {"ratios": [6, 5, 4, 4]}, "transformer": {"layer_scale": None}},
    ),
    "no delay, one depth input": (
        {"delays": [0] * 17, "depformer_multi_linear": False, "norm": "layer_norm", "text_card_out": 513},
        {"seanet": {"ratios": [16, 12, 5], "compress": 1, "residual_kernel_size": 1}},
    ),
    "a width for each depth step": (
        {
            "depformer_weights_per_step_schedule": [0, 1, 1, 2, 2, 2, 2, 2],
            "depformer_dim_feedforward": [128, 90, 50],
            "depformer_low_rank_embeddings": 5,
            "norm": "rms_norm",
        },
        {},
    ),
}


def checkpoint_info(folder):
    require_package("moshi")
    from moshi.models.loaders import CheckpointInfo

    names = {"moshi_weights": "model.safetensors", "mimi_weights": "mimi.safetensors", "tokenizer": "tokenizer.model"}
    names |= {"config_path": "config.json", "mimi_config_path": "mimi_config.json"}
    return CheckpointInfo.from_hf_repo("unused", **{key: folder / name for key, name in names.items()})


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes(tmp_path, shape):
    folder, (lm_changes, mimi_changes) = copy_model("moshi", tmp_path), SHAPES[shape]
    usual = json.loads((folder / "mimi_config.json").read_text())
    edit_json(folder / "config.json", **lm_changes)
    edit_json(folder / "mimi_config.json", **{key: usual[key] | changes for key, changes in mimi_changes.items()})
    info = checkpoint_info(folder)
    from moshi.models.loaders import get_mimi

    weights = SeededWeights(torch.device("cpu"), seed=3)
    blank = {"model": info.get_moshi(load_weight=False), "mimi": get_mimi(None, info.mimi_config)}
    for name, model in blank.items():
        tensors = {key: weights.read(key, tensor.shape) for key, tensor in model.state_dict().items()}
        save_file(tensors, folder / f"{name}.safetensors")
    frames = noise_frames(14)

    theirs = moshi_trace(info.get_mimi(), info.get_moshi(dtype=torch.float32), frames)
    ours = trace(load(folder), frames)

    assert torch.equal(ours.codes, theirs.codes)
    assert torch.equal(ours.tokens, theirs.tokens)
    assert relative_error(ours.text_logits, theirs.text_logits) < 1e-4
    assert relative_error(ours.audio, theirs.audio) < 1e-4


def assert_close_to_moshi(model, device, dtype):
    """Rounding may part two greedy calls for good, so they are compared up to the first token that differs."""
    require_package("moshi")
    from moshi.models.loaders import CheckpointInfo, get_moshi_lm
    from moshi.run_inference import get_condition_tensors
    from safetensors.torch import load_file

    frames = read_frames(REFERENCE / "kame" / "input.wav")[:25]
    ours = trace(load(model, device=device, dtype=dtype, quantize="none"), frames)

    if os.path.isdir(model):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("moshi.models.loaders.hf_hub_download", lambda repo, name, **_: os.path.join(repo, name))
            info = CheckpointInfo.from_hf_repo(str(model))
    else:
        repo, _, revision = model.partition("@")
        info = CheckpointInfo.from_hf_repo(repo, revision=revision or None)
    tensors = load_file(info.moshi_weights)
    oracle = tensors.pop("oracle_emb.weight", None)
    if oracle is None:
        lm = info.get_moshi(device, getattr(torch, dtype))
    else:
        # That package has no oracle. Without hints the stream is all padding, which adds one vector to every input.
        tensors["text_emb.weight"] = tensors["text_emb.weight"].float() + oracle[3].float()
        lm = get_moshi_lm(None, info.lm_config, device, getattr(torch, dtype))
        lm.load_state_dict(tensors)
    conditions = get_condition_tensors(info.model_type, lm, 1, 1.0)
    theirs = moshi_trace(info.get_mimi(device), lm, frames, condition_tensors=conditions)

    agreed = int((ours.tokens == theirs.tokens).all(dim=1).int().cumprod(dim=0).sum())
    assert (ours.codes == theirs.codes).float().mean() > 0.95
    assert agreed >= 3
    assert relative_error(ours.text_logits[:agreed], theirs.text_logits[:agreed]) < 0.05
    assert relative_error(ours.audio[:agreed], theirs.audio[:agreed]) < 0.05


@pytest.mark.weights
@pytest.mark.timeout(3600)
def test_a_trained_checkpoint():
    device, dtype = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")
    assert_close_to_moshi(os.environ["KAME_TEST_MODEL"], device, dtype)


def test_that_comparison_on_a_seeded_checkpoint():
    assert_close_to_moshi(REFERENCE / "kame" / "model", "cpu", "float32")
