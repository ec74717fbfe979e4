"""What the runtime needs of a checkpoint. Its shape is known first, so that a misfit downloads no weights."""

from dataclasses import dataclass
from typing import Protocol

from kame_engine.checkpoint.lm_config import GenerationDefaults
from kame_engine.model.config import LMConfig, MimiConfig
from kame_engine.model.weights import Adapter, Weights
from kame_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Contents:
    lm: Weights
    mimi: Weights
    tokenizer: Tokenizer
    adapter: Adapter | None = None


class Checkpoint(Protocol):
    lm_config: LMConfig
    mimi_config: MimiConfig
    generation: GenerationDefaults
    quantized: bool
    """Whether its weights are int8 already, so that keeping them so loses nothing."""

    def open(self) -> Contents: ...
