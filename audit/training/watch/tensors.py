"""Reads tensors as NumPy arrays: whole, or as samples small enough to keep for every step."""

from typing import Any

import numpy as np
import torch

from dpaudit.attacks.gradients.step import Array

_SAMPLE = 512


def is_dense(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested


def as_tensor(value: Any) -> torch.Tensor | None:
    """An array of floats as a tensor that shares its memory. Anything else gives None."""
    if type(value) is np.ndarray and value.dtype in (np.float32, np.float64):
        plain = value.flags.writeable and min(value.strides, default=0) >= 0
        return torch.from_numpy(value) if plain else None
    if isinstance(value, torch.Tensor) and value.is_floating_point() and is_dense(value):
        return value.detach()
    return None


def to_floats(tensor: torch.Tensor) -> Array:
    """A copy on the CPU, in single precision at least."""
    kind = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    return tensor.detach().to("cpu", kind, copy=True).numpy()


def sample(tensor: torch.Tensor, size: int = _SAMPLE) -> Array:
    """A copy of at most `size` coordinates, spread over the tensor."""
    flat = (tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
    return to_floats(flat[:: max(1, len(flat) // size) | 1][:size])
