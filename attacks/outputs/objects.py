"""What to read from one text, date, key, library object or fitted model, as plain values."""

import dataclasses
import datetime
import logging
import numbers
import random
import re
import types
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

MACHINERY = (
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    np.random.SeedSequence,
    random.Random,
    logging.Logger,
    uuid.UUID,
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
)
# A model's running time and its count of iterations belong to the timing attack.
_BOOKKEEPING = re.compile(r"accountant|random_state|(fit|score)_times?_?$|^n_iter_$")
_RANKS_SHOWN = 6
# Commas group thousands unless the number stands in a list. A short unit may follow, as in 41k.
_GROUPED = r"(?<![,\[-])-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?(?![\d\]]|[,.]\d)"
_PLAIN = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(rf"(?<![\w.])(?:{_GROUPED}|{_PLAIN})(?=[^\W\d_]{{0,3}}(?!\w))")


def wording_and_numbers(value: str | bytes) -> tuple[str, list[float]]:
    """A text with # in place of each number, and those numbers."""
    text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return _NUMBER.sub("#", text), [float(one.replace(",", "")) for one in _NUMBER.findall(text)]


def plain_key(key: Any) -> Any:
    """A mapping's key as a number, a text or a tuple of them."""
    if isinstance(key, np.generic):
        key = key.item()
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    if isinstance(key, float):
        # Keys that differ by rounding alone are one key.
        return float(f"{key:.11g}") if key == key else "NaN"
    return key if isinstance(key, int) else str(key)


def key_order(keys: Sequence[Any]) -> str:
    """How the keys are shuffled, in words that name none of them."""
    try:
        places = sorted(range(len(keys)), key=lambda place: keys[place])
    except (TypeError, ValueError, ArithmeticError):
        places = sorted(range(len(keys)), key=lambda place: repr(keys[place]))
    if places == list(range(len(keys))):
        return "sorted"
    if len(keys) <= _RANKS_SHOWN:
        return f"ordered so that sorting would take places {places}"
    return f"in one unsorted order (checksum {zlib.crc32(repr(places).encode()):08x})"


def seconds(value: Any) -> float:
    """A date or a duration as a number."""
    if isinstance(value, datetime.datetime):
        value = value.replace(tzinfo=None)
    if value != value:
        return np.nan
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return float(np.timedelta64(value) / np.timedelta64(1, "s"))
    return float((np.datetime64(value, "us") - np.datetime64(0, "us")) / np.timedelta64(1, "s"))


def _from_pandas(value: Any) -> Any:
    if hasattr(value, "columns"):
        return {name: _from_pandas(column) for name, column in value.items()}
    if not hasattr(value, "to_numpy"):
        return str(value)
    index = getattr(value, "index", None)
    if index is None or type(index).__name__ == "RangeIndex" or not index.is_unique:
        return value.to_numpy()
    return dict(zip(index.tolist(), value.tolist(), strict=True))


def attributes(value: Any) -> dict[str, Any]:
    """What an object publishes. A model also carries its private arrays wherever it is saved."""
    names: Iterable[str]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    elif hasattr(value, "__dict__"):
        names = list(vars(value))
    elif hasattr(value, "__slots__"):
        names = value.__slots__
    else:
        return _state(value)
    found = {name: getattr(value, name, None) for name in names if not _BOOKKEEPING.search(name)}
    return {
        name: item
        for name, item in found.items()
        if not name.startswith("_") or (hasattr(value, "fit") and isinstance(item, np.ndarray))
    }


def has_private(value: Any) -> bool:
    """Whether an object holds more than it publishes."""
    return bool(getattr(value, "__dict__", {}).keys() - attributes(value).keys())


def _state(value: Any) -> dict[str, Any]:
    """That of an extension type, such as scikit-learn's trees."""
    try:
        state = value.__getstate__()
    except TypeError:
        return {}
    return state if isinstance(state, dict) else {}


CONVERSIONS: tuple[tuple[Callable[[Any], bool], Callable[[Any], Any]], ...] = (
    (lambda v: type(v).__module__.startswith("pandas"), _from_pandas),
    (lambda v: isinstance(v, numbers.Complex), lambda v: (v.real, v.imag)),
    (lambda v: isinstance(v, np.generic), lambda v: v.item()),
    (lambda v: hasattr(v, "state_dict"), lambda v: v.state_dict()),
    (lambda v: hasattr(v, "detach"), lambda v: v.detach().cpu().numpy()),
    (lambda v: hasattr(v, "toarray"), lambda v: v.toarray()),
    (lambda v: hasattr(v, "__array__"), np.asarray),
    (lambda v: isinstance(v, Collection) and not hasattr(v, "__dict__"), list),
)
