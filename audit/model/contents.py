"""The arrays of numbers that a model carries, which whoever receives it can read."""

import sys
import types
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from dpaudit.attacks.models.stored_rows import Matrix

# Pickle saves code by its name alone.
_NO_DATA = (str, bytes, Real, types.NoneType, type, types.FunctionType, types.ModuleType)
# More than a model with a million rows in Python's own lists has.
_MOST_OBJECTS = 4_000_000

Arrays = list[tuple[str, Matrix]]


def arrays_in(model: Any) -> Arrays:
    """What pickling the model would save, by the class and attribute that hold it.

    Arrays of one shape in one place are joined, so that a list of rows becomes a matrix. Call this
    before asking the model anything, since it may keep what it was last asked.
    """
    found: dict[tuple[str, tuple[int, ...], bool], list[Matrix]] = defaultdict(list)
    waiting, seen = [(type(model).__name__, model)], dict[int, Any]()
    while waiting and len(seen) < _MOST_OBJECTS:
        place, value = waiting.pop()
        if isinstance(value, _NO_DATA) or id(value) in seen:
            continue
        seen[id(value)] = value
        try:
            with warnings.catch_warnings(action="ignore"):
                if (array := as_numbers(value)) is None:
                    waiting.extend(_parts(place, value))
                elif 0 not in array.shape:
                    rows = array if array.ndim > 1 else array.reshape(1, -1)
                    found[place, rows.shape[1:], sparse.issparse(rows)].append(rows)
        except Exception:  # Only some of what a model refers to can be saved.
            continue
    return [(place, _joined(parts)) for (place, *_), parts in found.items()]


def array_types() -> tuple[type, ...]:
    """The containers of numbers that have a shape."""
    torch = sys.modules.get("torch")
    usual = (np.ndarray, pd.DataFrame, pd.Series, sparse.sparray, sparse.spmatrix)
    return (*usual, torch.Tensor) if torch else usual


def as_numbers(value: Any) -> Matrix | None:
    """The numbers of an array, a table or a plain list. None for anything else."""
    if isinstance(value, list | tuple):
        return np.array(value, float) if all(isinstance(v, Real) for v in value) else None
    if not isinstance(value, array_types()):
        return None
    if isinstance(value, pd.DataFrame):
        return value.select_dtypes(["number", "bool"]).to_numpy(np.float64, na_value=np.nan)
    if sparse.issparse(value):
        return sparse.csr_array(value)
    anything: Any = value
    if hasattr(anything, "detach"):
        tensor = anything.detach().cpu().to_dense()
        # NumPy has no bfloat16.
        return (tensor.float() if tensor.element_size() < 4 else tensor).numpy()
    array = np.asarray(value)
    return array if array.dtype.kind in "biuf" else None


def _parts(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    torch = sys.modules.get("torch")
    if isinstance(value, np.ndarray | pd.Series):
        yield place, value.tolist() if value.dtype == object else None
    elif isinstance(value, Mapping):
        yield from ((place, part) for item in value.items() for part in item)
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((place, part) for part in value)
        # A row may stand beside its name or its label.
        yield place, [part for part in value if isinstance(part, Real)] or None
    elif torch and isinstance(value, torch.nn.Module):
        yield from _attributes(value, _module_state(value))
    else:
        yield from _pickled_parts(place, value)


def _module_state(module: Any) -> dict[str, Any]:
    """A module is released by its tensors, and not with the loaders and hooks of its training."""
    own = {
        name: part
        for name, part in vars(module).items()
        if isinstance(part, array_types()) or hasattr(part, "get_params")
    }
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return own | dict(tensors) | dict(module.named_children())


def _pickled_parts(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    try:
        arguments, state, items, pairs = [*value.__reduce_ex__(4), None, None, None][1:5]
    except Exception:
        arguments, state, items, pairs = None, vars(value), None, None
    if isinstance(state, dict):
        yield from _attributes(value, state)
        state = None
    yield place, [arguments, state, *(items or ()), *(pairs or ())]


def _attributes(owner: Any, state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{type(owner).__name__}.{name}", part) for name, part in state.items())


def _joined(parts: list[Matrix]) -> Matrix:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)
