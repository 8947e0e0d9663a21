"""Finds and replaces the arrays in records, batches and parameters. It does not import torch."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import cache
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import optree

from dpaudit.attacks.gradients.step import Array

_NAMESPACE = "dpaudit"
_SKETCHED_TENSORS = 12


def arrays_in(tree: Any) -> list[Any]:
    """Each array, number or list of numbers, in the order in which `map_arrays` meets them."""
    return list(filter(_is_array, _flatten(tree, _is_array)[0]))


def tensors_in(tree: Any) -> list[Any]:
    return list(filter(is_tensor, arrays_in(tree)))


def map_arrays(change: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of nested containers with each array, number or list of numbers changed."""
    leaves, layout = _flatten(tree, _is_array)
    return layout.unflatten(change(leaf) if _is_array(leaf) else leaf for leaf in leaves)


def named_leaves(tree: Any, name: str) -> tuple[dict[str, Any], Callable[[Iterable[Any]], Any]]:
    """Each leaf by the code that reaches it from `name`, and what puts leaves together again."""
    leaves, layout = _flatten(tree, is_tensor)
    names = (accessor.codify(name) for accessor in layout.accessors())
    return dict(zip(names, leaves, strict=True)), layout.unflatten


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_numpy(value: Any) -> Array:
    """One of those arrays, of the same type where NumPy has it."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if value.dtype is sys.modules["torch"].bfloat16 else value).numpy()
    return np.asarray(value)


def like(original: Any, array: Array) -> Any:
    """The inverse of `to_numpy(original)`."""
    if is_tensor(original):
        return original.new_tensor(array)
    if isinstance(original, np.generic):
        return array[()]
    return array.tolist() if isinstance(original, int | float | list) else array


def sketch(samples: Iterable[Array]) -> Array:
    """One short vector that stands for a whole update."""
    parts = list(islice(samples, _SKETCHED_TENSORS))
    return np.concatenate(parts).astype(np.float32) if parts else np.zeros(0, dtype=np.float32)


def _is_array(value: Any) -> bool:
    if is_tensor(value) or isinstance(value, int | float):
        return True
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], int | float) and len({*map(type, value)}) == 1
    return hasattr(value, "__array__") and hasattr(value, "dtype") and hasattr(value, "shape")


def _flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], optree.PyTreeSpec]:
    def stops(value: Any) -> bool:
        kind: Any = type(value)
        _register(kind)
        return is_leaf(value)

    # The order of a record's fields tells which of them is its label.
    with optree.dict_insertion_ordered(True, namespace=_NAMESPACE):
        return optree.tree_flatten(tree, stops, namespace=_NAMESPACE)


@cache
def _register(kind: Any) -> None:
    """optree opens only the containers that it has been told of."""
    if optree.register_pytree_node.get(kind, namespace=_NAMESPACE):
        return
    if issubclass(kind, Mapping | list | tuple):
        entry: type[optree.PyTreeEntry] = optree.GetItemEntry
    elif is_dataclass(kind) or kind is SimpleNamespace:
        entry = optree.GetAttrEntry
    else:
        return
    optree.register_pytree_node(kind, _parts, _rebuilt, path_entry_type=entry, namespace=_NAMESPACE)


def _parts(node: Any) -> tuple[tuple[Any, ...], Any, tuple[Any, ...]]:
    if isinstance(node, Mapping | list | tuple):
        parts = dict(node.items() if isinstance(node, Mapping) else enumerate(node))
    else:
        names = [one.name for one in fields(node)] if is_dataclass(node) else vars(node)
        parts = {name: getattr(node, name) for name in names if hasattr(node, name)}
    return tuple(parts.values()), (node, tuple(parts)), tuple(parts)


def _rebuilt(original: Any, values: Iterable[Any]) -> Any:
    node, keys = original
    if isinstance(node, list | tuple):
        return type(node)(values)
    parts = dict(zip(keys, values, strict=True))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return type(node)(parts)  # type: ignore[call-arg]
    rebuilt = copy.copy(node)
    for key, value in parts.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = value
        else:  # A dataclass may be frozen, or check its fields when it is made.
            object.__setattr__(rebuilt, key, value)
    return rebuilt
