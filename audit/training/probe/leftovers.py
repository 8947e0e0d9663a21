"""Copies of the plain values that a step changed: numbers, arrays, and containers of them."""

import zlib
from collections import deque
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from dpaudit.attacks.gradients.carry import Leftover
from dpaudit.audit.training.nesting import to_numpy
from dpaudit.audit.training.tensors import is_dense

_MOST_COORDINATES, _MOST_ITEMS, _DEEPEST = 2**20, 256, 3


class _NotPlainError(Exception):
    pass


def leftover(name: str, value: Any) -> Leftover | None:
    """None for a value that is large, or of any other type."""
    try:
        copy = copied(value)
    except _NotPlainError:
        return None
    return Leftover(name, _digest(copy), copy)


def copied(value: Any, depth: int = 0) -> Any:
    """The script may change a planted value in place, so each trial gets its own."""
    kind = type(value)
    if value is None or kind in (bool, int, float) or issubclass(kind, np.number):
        return value
    if kind is torch.Tensor and is_dense(value) and value.numel() <= _MOST_COORDINATES:
        return value.detach().clone()
    if kind is np.ndarray and value.dtype.kind in "biuf" and value.size <= _MOST_COORDINATES:
        return value.copy()
    if kind not in (dict, list, tuple, deque) or len(value) > _MOST_ITEMS or depth == _DEEPEST:
        raise _NotPlainError
    if kind is not dict:
        items = [copied(item, depth + 1) for item in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    if not all(type(key) in (str, int) for key in value):
        raise _NotPlainError
    return {key: copied(item, depth + 1) for key, item in value.items()}


def _digest(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        value = to_numpy(value)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, dict | list | tuple | deque):
        return tuple(map(_digest, value.values() if isinstance(value, dict) else value))
    return repr(value)
