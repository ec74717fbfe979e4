"""The cheapest checkpoint that still has every stage of a step, and a real model's context of 3,000 frames."""

import json
import shutil

import torch
from safetensors.torch import save_file

from kame_engine.checkpoint.keys import Keys
from kame_engine.checkpoint.lm_config import parse_lm
from kame_engine.checkpoint.mimi_config import parse_mimi
from kame_engine.checkpoint.seeded import SeededWeights
from kame_engine.model.layout import lm_layout, mimi_layout
from tests.support import REFERENCE

SOURCE = REFERENCE / "kame" / "model"
FEWER = {
    "dim": 32,
    "num_heads": 1,
    "num_layers": 1,
    "depformer_num_layers": 1,
    "n_q": 4,
    "dep_q": 2,
    "delays": [0, 0, 1, 0, 1],
}


def write_model(folder):
    """`random:tiny` runs the real model's 8 depth steps, which would make an hour's frames too slow."""
    lm, mimi = (json.loads((SOURCE / name).read_text()) for name in ("config.json", "mimi_config.json"))
    lm |= FEWER | {"context": 3_000}
    mimi["seanet"] |= {"ratios": [32, 30], "n_filters": 2}
    mimi["transformer"]["num_layers"] = 1
    (folder / "config.json").write_text(json.dumps(lm))
    (folder / "mimi_config.json").write_text(json.dumps(mimi))
    shutil.copyfile(SOURCE / "tokenizer.model", folder / "tokenizer.model")
    config = parse_lm(Keys({key: value for key, value in lm.items() if not key.endswith("_name")}, "config.json"))
    layouts = {"model": lm_layout(config), "mimi": mimi_layout(parse_mimi(Keys(mimi, "Mimi")), config.codebooks)}
    weights = SeededWeights(torch.device("cpu"))
    for name, layout in layouts.items():
        save_file(
            {key: weights.read(key, shape) for key, shape in layout.shapes.items()}, folder / f"{name}.safetensors"
        )
    return folder
