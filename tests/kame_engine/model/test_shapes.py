import pytest
import torch

from kame_engine.checkpoint.keys import Keys
from kame_engine.checkpoint.lm_config import parse_lm
from kame_engine.model.builder import Builder
from kame_engine.model.config import MimiConfig
from kame_engine.model.layout import Layout, lm_layout
from kame_engine.model.mimi import Mimi
from tests.support import REFERENCE


def published(name):
    """With fused attention projections split, as the engine names them."""
    shapes = {}
    for line in (REFERENCE / "shapes" / f"{name}.tsv").read_text().splitlines():
        key, shape = line.split("\t")
        rows, *rest = map(int, shape.split("x"))
        stem = key.removesuffix("_weight") if key.endswith("in_proj_weight") else key.removesuffix(".weight")
        if stem.endswith(("self_attn.in_proj", "self_attn.out_proj")):
            sets = 8 if key.startswith("depformer") else 1
            shapes |= {f"{stem}s.{index}.weight": (rows // sets, *rest) for index in range(sets)}
        else:
            shapes[key] = (rows, *rest)
    return shapes


@pytest.mark.parametrize(("name", "oracle"), [("kame-7b", True), ("moshi-7b", False)])
def test_the_7b_model_on_the_meta_device_has_exactly_the_published_tensors(name, oracle):
    assert lm_layout(parse_lm(Keys({}, "defaults")), oracle).shapes == published(name)


def test_mimi_has_the_published_tensors_but_for_a_training_flag():
    layout = Layout(torch.device("meta"))
    Mimi(MimiConfig(), 32, Builder(layout, torch.device("meta")))
    assert layout.shapes == {name: shape for name, shape in published("mimi").items() if "_initialized" not in name}
