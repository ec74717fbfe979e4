"""Checks each kernel against its twin on the device, with the shapes and values of real steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from kame_engine.kernels import Kernels

log = logging.getLogger(__name__)

FLOAT32_TOLERANCE = 5e-3
"""Relative error of a row. It allows for an int8 cache entry that rounds the other way."""
HALF_TOLERANCE = 5e-2


@contextmanager
def audited(kernels: Kernels) -> Iterator[None]:
    """Within the block, a kernel's first call with each shape runs its twin too. One that fails is replaced."""
    twins = Kernels()
    trusted = {each.name: getattr(kernels, each.name) for each in fields(kernels)}

    def checked(name: str) -> Callable[..., Any]:
        twin, seen = getattr(twins, name), set()

        def call(*arguments: Any) -> Any:
            signature = tuple(_kind(argument) for argument in arguments)
            if signature in seen or trusted[name] is twin:
                return trusted[name](*arguments)
            seen.add(signature)
            # Both write the same cache entries, so the twin also repairs what a bad kernel stored there.
            try:
                result = trusted[name](*arguments)
                problem = None if agree(result, twin(*arguments)) else "its result differs from its twin's"
            except Exception as error:
                problem = f"it failed to compile or run ({type(error).__name__}: {str(error)[-300:]})"
            if problem is None:
                return result
            log.warning("The %s kernel is not used, because %s. Its slower PyTorch twin runs instead.", name, problem)
            trusted[name] = twin
            return twin(*arguments)

        return call

    for name in trusted:
        setattr(kernels, name, checked(name))
    try:
        yield
    finally:
        for name, kernel in trusted.items():
            setattr(kernels, name, kernel)


def agree(result: Tensor | tuple[Tensor, ...], expected: Tensor | tuple[Tensor, ...]) -> bool:
    if isinstance(result, tuple) or isinstance(expected, tuple):
        return all(agree(*pair) for pair in zip(result, expected, strict=True))
    if not expected.is_floating_point():
        return torch.equal(result, expected)
    tolerance = FLOAT32_TOLERANCE if expected.dtype == torch.float32 else HALF_TOLERANCE
    error = (result.float() - expected.float()).norm(dim=-1)
    return bool((error <= tolerance * expected.float().norm(dim=-1)).all())


def _kind(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    return argument if argument is None or isinstance(argument, int) else type(argument)
