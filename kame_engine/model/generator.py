"""LMGen: one frame of the caller's codes in, one frame of the agent's text and codes out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kame_engine.model.cache import Cache, CacheSpec
from kame_engine.model.lm import LanguageModel
from kame_engine.model.rows import Rows


@dataclass(frozen=True)
class Controls:
    """One value for each row."""

    oracle: Tensor
    noise_key: Tensor
    temperature: Tensor
    text_temperature: Tensor
    top_k: Tensor
    text_top_k: Tensor


@dataclass(frozen=True)
class GeneratorState:
    slots: int
    cache: Cache
    """Under guidance it has twice the slots: the unwanted condition's follow the wanted one's."""
    recent: Tensor
    """[slots + 1, streams, largest delay + 1] tokens, newest first. No call reads further back than its own start."""


class Generator:
    def __init__(self, model: LanguageModel, cache: CacheSpec, guidance: float = 1.0) -> None:
        self.model = model
        self._cache = cache
        self._guidance = guidance
        self._guided = guidance != 1
        config = model.config
        self._own = 1 + config.agent_streams
        self._delays = torch.tensor(config.delays, device=model.device)
        self._initial = torch.tensor([config.text_card] + [config.card] * config.audio_streams, device=model.device)
        self._input_ages = self._delays[None, self._own :, None]
        self._output_ages = max(config.delays) - self._delays[None, : self._own, None]

    def new_state(self, slots: int) -> GeneratorState:
        delays, device = self.model.config.delays, self.model.device
        recent = torch.zeros(slots + 1, len(delays), max(delays) + 1, dtype=torch.long, device=device)
        return GeneratorState(slots, Cache(self._cache, slots * (1 + self._guided), device), recent)

    def step(self, state: GeneratorState, rows: Rows, codes: Tensor, controls: Controls) -> tuple[Tensor, Tensor]:
        """The text token and the agent's codes with their delays undone, and this step's text logits."""
        index = rows.state_rows(state.recent)
        recent = state.recent.index_select(0, index)
        heard = _pushed(recent[:, self._own :], codes)
        inputs = torch.cat([recent[:, : self._own, 0], _aged(heard, self._input_ages)], dim=1)
        inputs = torch.where(rows.positions[:, None] <= self._delays, self._initial, inputs)
        if self.model.has_oracle:
            inputs = torch.cat([inputs, controls.oracle[:, None]], dim=1)

        tokens, text_logits = self._generate(state, rows, inputs, controls)

        said = _pushed(recent[:, : self._own], tokens)
        state.recent.index_copy_(0, index, torch.cat([said, heard], dim=1))
        return _aged(said, self._output_ages), text_logits

    def _generate(self, state: GeneratorState, rows: Rows, inputs: Tensor, controls: Controls) -> tuple[Tensor, Tensor]:
        model, sample = self.model, self.model.kernels.sample
        condition = None
        if model.conditions is not None:
            condition = model.conditions[: 1 + self._guided, None].expand(-1, len(inputs), -1).flatten(0, 1)
            condition = condition.contiguous()
        attend = state.cache.attention(rows.doubled(state.slots) if self._guided else rows, model.kernels)
        context = model(self._spread(inputs), condition, attend)

        text_logits = self._merged(model.text_logits(context))
        tokens = [sample(text_logits, controls.text_temperature, controls.text_top_k, controls.noise_key, 0)]
        cache = model.depth.new_cache(context)
        for step in range(model.config.agent_streams):
            logits = self._merged(model.depth(step, context, self._spread(tokens[-1]), cache))
            tokens.append(sample(logits, controls.temperature, controls.top_k, controls.noise_key, 1 + step))
        return torch.stack(tokens, dim=1), text_logits

    def _spread(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens, tokens]) if self._guided else tokens

    def _merged(self, logits: Tensor) -> Tensor:
        if not self._guided:
            return logits
        wanted, unwanted = logits.float().chunk(2)
        return torch.lerp(unwanted, wanted, self._guidance)


def _pushed(recent: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([tokens[..., None], recent[..., :-1]], dim=2)


def _aged(recent: Tensor, ages: Tensor) -> Tensor:
    return recent.gather(2, ages.expand(len(recent), -1, -1))[..., 0]
