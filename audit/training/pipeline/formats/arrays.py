"""Files of arrays, whose first axis counts the records: npy, npz, torch's and safetensors."""

import io
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optree
import pandas as pd

from dpaudit.audit.core.errors import InputError
from dpaudit.audit.data.tables import read_arrays
from dpaudit.audit.training.pipeline.records import PrivateRecords, numbered, sources

SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
# A matrix that is no wider may hold a label or a person in some column.
_MOST_COLUMNS = 64
Arrays = dict[str, Any]


def read_array_file(path: Path) -> PrivateRecords:
    """Arrays of another length than the largest one, as of a test set, stay as they are."""
    try:
        arrays, save = _loaded(path)
    except InputError:
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(
            f"{path} cannot be read as plain arrays ({type(error).__name__}). Save tensors or "
            "arrays, alone or in a dict or tuple, and no other objects."
        ) from None
    sizes: Counter[int] = Counter()
    for array in arrays.values():
        sizes[len(array) if array.ndim else 0] += array.size
    if not sizes or not (count := sizes.most_common(1)[0][0]):
        raise InputError(f"{path} holds no array with a row for each record.")
    own = {name: array for name, array in arrays.items() if array.shape[:1] == (count,)}
    frame = pd.DataFrame({k: v for name, array in own.items() for k, v in _columns(name, array)})
    others = sorted(name for name in arrays.keys() - own.keys() if arrays[name].ndim)
    warning = f"These arrays have another length, and are taken to be public: {', '.join(others)}."

    def write(table: pd.DataFrame) -> bytes:
        return save(arrays | {name: _array(name, array, table) for name, array in own.items()})

    return PrivateRecords(path, frame, write, warnings=(warning,) * bool(others))


def _is_narrow(array: Any) -> bool:
    return bool(array.ndim == 2 and array.shape[1] <= _MOST_COLUMNS and array.dtype.kind == "f")


def _columns(name: str, array: Any) -> list[tuple[str, Any]]:
    if array.dtype.names:
        return [(field, array[field]) for field in array.dtype.names]
    if _is_narrow(array):
        return [(f"{name}{at}", column.astype(np.float64)) for at, column in enumerate(array.T)]
    return [(name, array if array.ndim == 1 else numbered(len(array)))]


def _array(name: str, like: Any, table: pd.DataFrame) -> Any:
    if like.dtype.names:
        return np.array(list(table[list(like.dtype.names)].itertuples(index=False)), like.dtype)
    if _is_narrow(like):
        return _as(like, table[[f"{name}{at}" for at in range(like.shape[1])]].to_numpy())
    if like.ndim == 1:
        return _as(like, table[name].to_numpy())
    rows, factors = sources(table[name], len(like))
    array, far = like[rows], np.flatnonzero(factors)
    factors = factors[far].reshape(-1, *[1] * (like.ndim - 1))
    if like.dtype.kind == "f":
        array[far] = _as(like, array[far] * factors)
    elif like.dtype.kind in "iu":  # Pixels and tokens must stay in their range.
        array[far] = np.where((array[far] % 2 == 0) | (factors > 0), like.max(), like.min())
    return array


def _as(like: Any, values: Any) -> Any:
    if like.dtype.kind not in "iuf":
        return values.astype(like.dtype.type)
    limits = np.finfo(like.dtype) if like.dtype.kind == "f" else np.iinfo(like.dtype)
    return np.clip(values, limits.min, limits.max).astype(like.dtype)


def _loaded(path: Path) -> tuple[Arrays, Callable[[Arrays], bytes]]:
    """The arrays, and what makes such a file of others."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return read_arrays(path), lambda arrays: _bytes(lambda out: np.savez(out, **arrays))
    if suffix == ".npy":
        array = np.load(path, allow_pickle=False)
        return {"": array}, lambda arrays: _bytes(lambda out: np.save(out, arrays[""]))
    if suffix == ".safetensors":
        from safetensors.numpy import load_file, save

        return load_file(path), save
    import torch

    keys, leaves, nesting = optree.tree_flatten_with_path(
        torch.load(path, "cpu", weights_only=True)
    )
    names = [".".join(map(str, key)) for key in keys]
    tensors = {
        n: leaf.numpy() for n, leaf in zip(names, leaves, strict=True) if torch.is_tensor(leaf)
    }

    def save_tensors(arrays: Arrays) -> bytes:
        own = [
            torch.from_numpy(arrays[name]) if name in arrays else leaf
            for name, leaf in zip(names, leaves, strict=True)
        ]
        return _bytes(lambda out: torch.save(nesting.unflatten(own), out))

    return tensors, save_tensors


def _bytes(save: Callable[[io.BytesIO], object]) -> bytes:
    save(out := io.BytesIO())
    return out.getvalue()
