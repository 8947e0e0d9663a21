"""The attack that asks no prediction: it looks for records in the model's own arrays.

A model may keep records as it scaled, encoded or embedded them. It does the same to a record that
it is asked about, so every array with a row per record that arises on the way is looked up too.
"""

import sys
import types
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
from scipy import sparse, stats

from dpaudit.attacks.models.signals import Floats, Mask
from dpaudit.attacks.models.stored_rows import Matrix, RowIndex, layouts
from dpaudit.audit.model.task import BATCH, outputs_of

ATTACK = "stored rows"
# The chance that arrays which say nothing of the members are taken to hold them.
_LEVEL = 0.002
# Fewer rows than this may be a model's list of classes, or its zeros.
_LEAST_COPIES = 3
# Pickle saves code by its name alone.
_NO_DATA = (str, bytes, Real, types.NoneType, type, types.FunctionType, types.ModuleType)
# More than a model with a million rows in Python's own lists has.
_MOST_OBJECTS = 4_000_000

Arrays = list[tuple[str, Matrix]]


class Match(NamedTuple):
    """The records that one array holds in one form."""

    place: str
    rows: int
    """How many distinct rows the array has."""
    held: Mask


class Holding(NamedTuple):
    """What a model holds of its members, with the non-members as the control."""

    scores: Floats
    place: str
    only_members: bool
    """Whether it holds members, and no non-member that differs from all of them."""


def matches(model: Any, arrays: Arrays, x: Any) -> list[Match]:
    """Each of the model's arrays that holds some of the records `x`."""

    @cache
    def indexes(width: int, as_given: bool) -> list[tuple[str, RowIndex]]:
        return [
            (place, RowIndex(rows))
            for place, array in arrays
            for rows in layouts(array, width, loosely=as_given)
        ]

    found: dict[Hashable, Match] = {}
    batches = -(-len(x) // BATCH) if arrays else 0
    for first in range(batches):
        rows = np.arange(first, len(x), batches)

        def look_up(name: Hashable, form: Matrix, rows: Any = rows) -> None:
            for number, (place, index) in enumerate(indexes(form.shape[1], name is None)):
                # What every record matches, such as its nearest neighbour, is no copy of it.
                if (held := index.holds(form)).any() and not held.all():
                    blank = Match(place, len(index), np.zeros(len(x), dtype=bool))
                    found.setdefault((name, number), blank).held[rows] = held

        _each_form(x.iloc[rows] if hasattr(x, "iloc") else x[rows], model, look_up)
    # Of arrays that hold the same records, the smallest says most.
    largest_first = sorted(found.values(), key=lambda one: (one.rows, one.place), reverse=True)
    return list({match.held.tobytes(): match for match in largest_first}.values())


def likely_place(model: Any, x: Any, decoys: Any) -> str | None:
    """Where a model that trained on `x` seems to keep it. This only steers the audit."""
    real = np.arange(len(x) + len(decoys)) < len(x)
    found = matches(model, arrays_in(model), np.concatenate([x, decoys]))
    gaps = [(one.held[real].mean() - 2 * one.held[~real].mean(), one.place) for one in found]
    gap, place = max(gaps, default=(0, None))
    return place if gap > 0 else None


def scores(found: list[Match], records: int) -> Floats:
    """Higher for a record that is held, without knowing the members. A rarer match says more."""
    return sum((-np.log(one.held.mean()) * one.held for one in found), np.zeros(records))


def scores_in(model: Any, place: str | None, x: Any) -> Floats:
    """The same for one attribute of a model that has not been asked anything yet."""
    arrays = [one for one in arrays_in(model) if one[0] == place] if place else []
    return scores(matches(model, arrays, x), len(x))


def holding(found: list[Match], x: Any, member: Mask) -> Holding | None:
    """The arrays that hold members beyond chance, if any do."""
    if not found:
        return None
    level, lone = _LEVEL / (2 * len(found)), _lone_rows(x)

    def only_members(match: Match) -> bool:
        copies = match.held[lone]
        mostly = copies.sum() >= max(_LEAST_COPIES, match.rows / 2)
        return not copies[~member[lone]].any() and (mostly or _chance(copies, member[lone]) < level)

    sure = [one for one in found if only_members(one)]
    kept = sure or [one for one in found if _chance(one.held, member) < level]
    if not kept:
        return None
    plainest = max(kept, key=lambda one: one.held[member].mean() - one.held[~member].mean())
    return Holding(scores(kept, len(member)), plainest.place, bool(sure))


def _lone_rows(x: Any) -> Mask:
    """The records whose features no other record has."""
    flat = np.ascontiguousarray(x).reshape(len(x), -1)
    _, kind, counts = np.unique(
        flat.view(f"V{flat[0].nbytes}").ravel(), return_inverse=True, return_counts=True
    )
    return np.asarray(counts[kind] == 1)


def _chance(held: Mask, member: Mask) -> float:
    """Fisher's p-value for members being held more often."""
    if not held.any():
        return 1.0
    return float(stats.hypergeom.sf(held[member].sum() - 1, len(held), member.sum(), held.sum()))


def _each_form(records: Any, model: Any, look_up: Callable[[Hashable, Matrix], None]) -> None:
    """Pass on the records as they are, under the name None, and then as the model turns them."""
    given, kinds = _as_matrix(records), _array_types()
    if given.shape[1]:
        look_up(None, given)
    visited: dict[Hashable, Any] = {}
    names: Counter[Hashable] = Counter()

    def notice(name: Hashable, value: Any) -> None:
        if len(value.shape) < 2 or value.shape[0] != len(records) or id(value) in visited:
            return
        # A dense array may be scaled in place, so it is known by its content.
        if sparse.issparse(value) or hasattr(value, "iloc"):
            visited[id(value)] = value
        form = _as_matrix(value)
        ends = form.data[:BATCH] if sparse.issparse(form) else form[[0, len(form) // 2, -1]]
        if form.shape[1] < 2 or (content := (form.shape, ends.tobytes())) in visited:
            return
        visited[content] = None
        # Probabilities of classes are answers, and the leaves of a tree list them.
        if form.shape[1] == given.shape[1] or not np.allclose(form.sum(axis=1), 1):
            names[name] += 1
            look_up((name, names[name]), form)

    def watch(frame: types.FrameType, event: str, result: Any) -> None:
        if event in ("call", "return"):
            for name, value in [*frame.f_locals.items(), ("", result)]:
                if issubclass(type(value), kinds):
                    with suppress(Exception):
                        notice((frame.f_code, name), value)

    # A model that fails on these records still shows what it holds as given.
    with (
        suppress(Exception),
        warnings.catch_warnings(action="ignore"),
        joblib.parallel_config(backend="sequential"),
        _profiled(watch),
    ):
        outputs_of(model, records, sharp=False)


def _as_matrix(value: Any) -> Matrix:
    array = _as_numbers(value)
    return np.empty((len(value), 0)) if array is None else array.reshape(array.shape[0], -1)


@contextmanager
def _profiled(watch: Callable[[types.FrameType, str, Any], None]) -> Iterator[None]:
    before: Any = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # cProfile's profiler is no function.
            before.enable()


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
                if (array := _as_numbers(value)) is None:
                    waiting.extend(_parts(place, value))
                elif 0 not in array.shape:
                    rows = array if array.ndim > 1 else array.reshape(1, -1)
                    found[place, rows.shape[1:], sparse.issparse(rows)].append(rows)
        except Exception:  # Only some of what a model refers to can be saved.
            continue
    return [(place, _joined(parts)) for (place, *_), parts in found.items()]


def _array_types() -> tuple[type, ...]:
    """The containers of numbers that have a shape."""
    torch = sys.modules.get("torch")
    usual = (np.ndarray, pd.DataFrame, pd.Series, sparse.sparray, sparse.spmatrix)
    return (*usual, torch.Tensor) if torch else usual


def _as_numbers(value: Any) -> Matrix | None:
    """The numbers of an array, a table or a plain list. None for anything else."""
    if isinstance(value, list | tuple):
        return np.array(value, float) if all(isinstance(v, Real) for v in value) else None
    if not isinstance(value, _array_types()):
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
        if isinstance(part, _array_types()) or hasattr(part, "get_params")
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
