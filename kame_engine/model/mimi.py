"""Streaming Mimi: a frame of audio to one code in each codebook, and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kame_engine.model import seanet
from kame_engine.model.builder import Builder
from kame_engine.model.cache import Cache, CacheSpec
from kame_engine.model.config import MimiConfig
from kame_engine.model.conv import Conv, History
from kame_engine.model.quantizer import Quantizer
from kame_engine.model.rows import Rows
from kame_engine.model.transformer import Transformer


@dataclass(frozen=True)
class CodecState:
    """What the encoder, or the decoder, remembers."""

    cache: Cache
    history: Tensor


def codec_cache(config: MimiConfig) -> CacheSpec:
    return CacheSpec(config.transformer, config.context, config.max_period, torch.float32, config.positions)


class Mimi:
    def __init__(self, config: MimiConfig, codebooks: int, build: Builder) -> None:
        self.config = config
        self._kernels, self._device = build.kernels, build.device
        dim, stride = config.transformer.dim, config.positions
        self._encoder = seanet.encoder(config, build)
        self._encoder_transformer = Transformer(config.transformer, build, "encoder_transformer.transformer")
        weight = build.exact("downsample.conv.conv.conv.weight", dim, dim, 2 * stride)
        self._downsample = Conv(build, weight.transpose(1, 2), None, stride)
        self._quantizer = Quantizer(config, build, codebooks)
        # Each channel is upsampled alone: taps for this frame's vector, and for the last frame's.
        taps = build.exact("upsample.convtr.convtr.convtr.weight", dim, 1, 2 * stride)[:, 0].T.contiguous()
        self._taps_now, self._taps_before = taps[:stride], taps[stride:]
        self._decoder_transformer = Transformer(config.transformer, build, "decoder_transformer.transformer")
        self._decoder = seanet.decoder(config, build)

    def new_encoder_state(self, slots: int) -> CodecState:
        return self._new_state(slots, self._encoder.history_size + self._downsample.history_size)

    def new_decoder_state(self, slots: int) -> CodecState:
        return self._new_state(slots, self.config.transformer.dim + self._decoder.history_size)

    def encode(self, state: CodecState, rows: Rows, audio: Tensor, codebooks: int) -> Tensor:
        """[rows, samples] to [rows, codebooks]."""
        history = History(state.history, rows)
        x = self._transform(self._encoder_transformer, state, rows, self._encoder(audio[..., None], history))
        x = self._downsample(x, history, replicate=True)
        history.save()
        return self._quantizer.encode(x[:, 0], codebooks)

    def decode(self, state: CodecState, rows: Rows, codes: Tensor) -> Tensor:
        """[rows, codebooks] to [rows, samples]."""
        history = History(state.history, rows)
        both = history.prepend(self._quantizer.decode(codes)[:, None], 1)
        x = torch.addcmul(both[:, :1] * self._taps_before, both[:, 1:], self._taps_now)
        audio = self._decoder(self._transform(self._decoder_transformer, state, rows, x), history)
        history.save()
        return audio[..., 0]

    def _transform(self, transformer: Transformer, state: CodecState, rows: Rows, x: Tensor) -> Tensor:
        stream, update = transformer(x.flatten(0, 1), None, state.cache.attention(rows, self._kernels))
        return (stream + update).view_as(x)

    def _new_state(self, slots: int, history_size: int) -> CodecState:
        history = torch.zeros(slots + 1, history_size, device=self._device)
        return CodecState(Cache(codec_cache(self.config), slots, self._device), history)
