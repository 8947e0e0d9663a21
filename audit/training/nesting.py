"""Finds and replaces the arrays in records, batches and parameters, however they are nested."""

from collections.abc import Callable, MutableMapping, Sequence
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch

from dpaudit.attacks.gradients.step import Array


def arrays_in(tree: Any) -> list[Any]:
    """Each array, number or list of numbers, in the order in which `map_arrays` meets them."""
    if _is_array(tree):
        return [tree]
    if isinstance(tree, MutableMapping):
        tree = list(tree.values())
    elif is_dataclass(tree) and not isinstance(tree, type):
        tree = [getattr(tree, field.name) for field in fields(tree) if field.init]
    parts = tree if isinstance(tree, list | tuple) else ()
    return [array for part in parts for array in arrays_in(part)]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Those of the arrays that are tensors."""
    return [one for one in arrays_in(tree) if isinstance(one, torch.Tensor)]


def map_arrays(change: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested containers with each array, number or list of numbers changed."""
    if _is_array(tree):
        return change(tree)
    if isinstance(tree, MutableMapping):
        mapping = copy(tree)
        for key, value in tree.items():
            mapping[key] = map_arrays(change, value)
        return mapping
    if isinstance(tree, list | tuple):
        items = [map_arrays(change, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if is_dataclass(tree) and not isinstance(tree, type):
        parts = {f.name: map_arrays(change, getattr(tree, f.name)) for f in fields(tree) if f.init}
        return replace(tree, **parts)
    return tree


def to_numpy(value: Any) -> Array:
    """One of those arrays, of the same type where NumPy has it."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return np.asarray((value.float() if value.dtype is torch.bfloat16 else value).numpy())
    return np.asarray(value)


def like(original: Any, array: Array) -> Any:
    """The inverse of `to_numpy(original)`."""
    if isinstance(original, torch.Tensor):
        return torch.tensor(array, dtype=original.dtype, device=original.device)
    if isinstance(original, np.generic):
        return array[()]
    return array.tolist() if isinstance(original, int | float | list) else array


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor | int | float):
        return True
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], int | float) and _all_numbers(value)
    return hasattr(value, "__array__") and hasattr(value, "dtype") and hasattr(value, "shape")


def _all_numbers(values: Sequence[Any]) -> bool:
    return all(type(value) is type(values[0]) for value in values)
