"""Puts weights on a device one tensor at a time, so that a file never sits whole in memory."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from kame_engine.kernels import Kernels
from kame_engine.model import linear
from kame_engine.model.linear import Linear
from kame_engine.model.weights import Adapter, Weights


@dataclass
class Builder:
    weights: Weights
    device: torch.device
    dtype: torch.dtype = torch.float32
    kernels: Kernels = field(default_factory=Kernels)
    quantize: bool = False
    adapter: Adapter | None = None
    fuse_adapter: bool = True
    panels: bool = False
    """Whether the model is small enough for a CPU to keep its matrices in two forms."""

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype).contiguous()

    def exact(self, name: str, *shape: int) -> Tensor:
        """In float32, for a tensor that is small or that is worked on before it is placed."""
        return self.weights.read(name, shape).to(self.device, torch.float32)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.place(self.weights.read(name, shape))

    def matrix(self, layer: str, outputs: int, inputs: int) -> Tensor:
        """A linear layer's weights in float32, with any adapter merged in."""
        weight = self.exact(f"{layer}.weight", outputs, inputs)
        if self.adapter and layer in self.adapter.ranks:
            up, down = self.adapter.factors(layer, outputs, inputs)
            weight.addmm_(up.to(self.device), down.to(self.device))
        return weight

    def dense(self, weight: Tensor, bias: Tensor | None = None, gelu: bool = False) -> Linear:
        form = linear.panelled if self.panels else linear.dense
        return form(self.place(weight), None if bias is None else self.place(bias), gelu)

    def linear(self, layer: str, outputs: int, inputs: int) -> Linear:
        if self.adapter and layer in self.adapter.ranks and not self.fuse_adapter:
            up, down = self.adapter.factors(layer, outputs, inputs)
            base = self._product(self.exact(f"{layer}.weight", outputs, inputs))
            return linear.adapted(base, self.dense(up), self.dense(down))
        return self._product(self.matrix(layer, outputs, inputs))

    def _product(self, weight: Tensor) -> Linear:
        return linear.int8(weight, self.kernels) if self.quantize else self.dense(weight)
