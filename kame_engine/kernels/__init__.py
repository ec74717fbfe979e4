"""The operations that have a fast form. Each has a PyTorch twin, which specifies it and is what a CPU runs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kame_engine.kernels import ring, twins
from kame_engine.kernels.ring import Ring, Window


@dataclass
class Kernels:
    """The forms in use. Models look them up at each call, so that start-up can swap one that fails its check."""

    add_norm: Callable[[Tensor, Tensor | None, Tensor, Tensor | None, float], tuple[Tensor, Tensor]] = twins.add_norm
    gate: Callable[[Tensor], Tensor] = twins.gate
    attend: Callable[[Tensor, Ring, Window], Tensor] = ring.attend
    attend_depth: Callable[[Tensor, Tensor, int], Tensor] = twins.attend_depth
    sample: Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor] = twins.sample
    int8_linear: Callable[[Tensor, Tensor, Tensor], Tensor] = twins.int8_linear

    @property
    def capturable(self) -> bool:
        """The attention twin slices by each call's length, which a CUDA graph would freeze."""
        return self.attend is not ring.attend


def triton_kernels() -> Kernels:
    """Raises `ImportError` without Triton."""
    from kame_engine.kernels import attention, depth, int8, pointwise, sampling

    return Kernels(
        add_norm=pointwise.add_norm,
        gate=pointwise.gate,
        attend=attention.attend,
        attend_depth=depth.attend_depth,
        sample=sampling.sample,
        int8_linear=int8.int8_linear,
    )
