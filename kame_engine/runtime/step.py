"""The step: encode, generate and decode for any set of calls, as one function of one tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kame_engine.model.generator import Generator
from kame_engine.model.mimi import Mimi
from kame_engine.runtime.batch import Batch, Row


class Step:
    """With Triton's kernels its shapes depend only on the number of rows, and it never waits for the device."""

    def __init__(self, mimi: Mimi, generator: Generator, slots: int) -> None:
        self.slots = slots
        self.config = generator.model.config
        self.kernels = generator.model.kernels
        self.device = generator.model.device
        self._mimi, self._generator = mimi, generator
        self._encoder_state = mimi.new_encoder_state(slots)
        self._generator_state = generator.new_state(slots)
        self._decoder_state = mimi.new_decoder_state(slots)

    def __call__(self, packed: Tensor, host: Sequence[Row] | None) -> Tensor:
        """For each row its audio, then its text token and codes."""
        batch = Batch.unpack(packed, host)
        tokens, _ = self.generate(batch, self.encode(batch))
        return torch.cat([self.decode(batch, tokens), tokens.float()], dim=1)

    def encode(self, batch: Batch) -> Tensor:
        # A call's opening step has no frame, so the encoder rests.
        rows = batch.rows.starting_at(1)
        return self._mimi.encode(self._encoder_state, rows, batch.audio, self.config.caller_streams)

    def generate(self, batch: Batch, codes: Tensor) -> tuple[Tensor, Tensor]:
        return self._generator.step(self._generator_state, batch.rows, codes, batch.controls)

    def decode(self, batch: Batch, tokens: Tensor) -> Tensor:
        rows = batch.rows.starting_at(self.config.first_output_step)
        return self._mimi.decode(self._decoder_state, rows, tokens[:, 1:])

    def fill(self, slot: int) -> None:
        """Put noise in a slot's caches, so that it can be stepped from any position."""
        self._encoder_state.cache.fill(slot)
        self._decoder_state.cache.fill(slot)
        for each in range(slot, len(self._generator_state.cache.rings[0].entries), self.slots):
            self._generator_state.cache.fill(each)
