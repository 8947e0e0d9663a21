"""Reduces what a run wrote to a digest of each value, so that a difference can be named."""

import hashlib
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

Keys = tuple[str, ...]
ARRAY = "array "
"""What the digest of one starts with."""
# A larger collection, such as a vocabulary, is one value.
_MOST_PARTS, _DEEPEST = 2000, 12


def saved_values(value: Any, keys: Keys) -> Iterator[tuple[Keys, str]]:
    """Each with the keys that lead to it."""
    parts = _parts(value) if len(keys) < _DEEPEST else None
    if not parts or len(parts) > _MOST_PARTS:
        yield keys, fingerprint(value)
        return
    if isinstance(value, Mapping):
        yield keys, fingerprint(list(parts))
    for name, part in parts.items():
        yield from saved_values(part, (*keys, name))


def _parts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return {str(key): part for key, part in value.items()}
    if isinstance(value, list | tuple):
        return {str(place): part for place, part in enumerate(value)}
    if hasattr(value, "shape") or hasattr(value, "__name__"):
        return None
    own = getattr(value, "__dict__", None)
    return dict(own) if isinstance(own, dict) else None


def fingerprint(value: Any) -> str:
    """Equal for equal content, in any process."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().contiguous().reshape(-1)
        return ARRAY + _hashed(str(value.shape).encode(), dense.view(torch.uint8).numpy().data)
    if isinstance(value, set | frozenset):
        return fingerprint(sorted(map(fingerprint, value)))
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind != "O":
        return ARRAY * (array.size > 1) + _hashed(str(array.shape).encode(), array.tobytes())
    with suppress(Exception):
        return _hashed(pickle.dumps(value))
    return type(value).__name__


def _hashed(*parts: Any) -> str:
    state = hashlib.sha1(usedforsecurity=False)
    for part in parts:
        state.update(part)
    return state.hexdigest()
