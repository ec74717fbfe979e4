"""Which tensors a model reads, found by building it on the meta device."""

import math
from functools import cache

import torch
from torch import Tensor

from kame_engine.model.builder import Builder
from kame_engine.model.config import LMConfig, MimiConfig
from kame_engine.model.lm import ORACLE_TABLE, LanguageModel
from kame_engine.model.mimi import Mimi
from kame_engine.model.weights import Shape

_META = torch.device("meta")


class Layout:
    """Weights without values, which note what is asked of them."""

    def __init__(self, *optional: str) -> None:
        self.shapes: dict[str, Shape] = {}
        self._optional = optional

    def __contains__(self, name: str) -> bool:
        return name in self._optional

    def read(self, name: str, shape: Shape) -> Tensor:
        self.shapes[name] = shape
        return torch.empty(shape, device=_META)

    def elements(self, tables: bool | None = None) -> int:
        """In all tensors, or only in those that are (or are not) embedding tables."""
        return sum(math.prod(shape) for name, shape in self.shapes.items() if tables in (None, "emb" in name))


@cache
def lm_layout(config: LMConfig, oracle: bool = True) -> Layout:
    layout = Layout(ORACLE_TABLE) if oracle else Layout()
    LanguageModel(config, Builder(layout, _META))
    return layout


@cache
def mimi_layout(config: MimiConfig, codebooks: int) -> Layout:
    layout = Layout()
    Mimi(config, codebooks, Builder(layout, _META))
    return layout
