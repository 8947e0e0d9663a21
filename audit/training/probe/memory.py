"""Gives back memory that a waiting copy, or a run that has ended, will never read again."""

import ctypes
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

_LARGE = 2**18


def shed(parameters: Iterable[Any]) -> None:
    """Opacus keeps a gradient for each record until the next step, and refuses to use it again."""
    large = [parameter for parameter in parameters if parameter.numel() >= _LARGE]
    for parameter in large:
        spent = getattr(parameter, "grad_sample", None)
        if isinstance(spent, torch.Tensor) and hasattr(spent, "_processed"):
            parameter.grad_sample = spent.new_zeros(()).expand(spent.shape)
            parameter.grad_sample._processed = True
        del spent
    # Only glibc has this.
    with suppress(AttributeError, TypeError):
        if large:
            ctypes.CDLL(None).malloc_trim(0)
