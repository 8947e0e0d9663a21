"""What one equation of a jaxpr does with noise."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from dpaudit.audit.training.pipeline.recording.following import Lineage, Operation
from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.numpy_noise import (
    FollowedArray,
    FollowedNumber,
    flat,
    lineage_of,
)
from dpaudit.audit.training.pipeline.recording.recorder import Recorder

FROM_NUMPY = (FollowedArray, FollowedNumber)
_NAMES = {
    Operation.ADD: "add add_any sub",
    Operation.SCALE: "mul div",
    Operation.REARRANGE: "neg reshape squeeze transpose broadcast_in_dim convert_element_type copy "
    "stage device_put reshard sharding_constraint stop_gradient reduce_precision slice split rev "
    "dynamic_slice dynamic_update_slice scatter scatter-add concatenate stack unstack tile pad "
    "select_n reduce_sum cumsum fft real",
    # A gather is one with rows of the identity, as in the look-up of an embedding.
    Operation.PRODUCT: "dot_general conv_general_dilated triangular_solve custom_linear_solve "
    "gather",
    Operation.COMPARE: "lt le gt ge",
}
_OPERATIONS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_ON_THE_HOST: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("add", "add_any"), np.add),
    **dict.fromkeys(("reshape", "squeeze", "convert_element_type", "stage"), np.asarray),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


class Operand(NamedTuple):
    """An array of JAX or of NumPy, or a number."""

    value: Any
    lineage: Lineage | None = None

    @classmethod
    def of(cls, value: Any) -> Self:
        lineage = lineage_of(value)
        if isinstance(value, FROM_NUMPY):
            value = np.array(value, jax.dtypes.canonicalize_dtype(np.asarray(value).dtype))
        return cls(value, lineage)

    def as_array(self) -> Any:
        """As the script gets it."""
        array = self.value if isinstance(self.value, jax.Array) else jax.device_put(self.value)
        if self.lineage:
            setattr(array, "lineage", self.lineage)  # noqa: B010
        return array


@dataclass(frozen=True)
class Equation:
    """With its operands in one evaluation."""

    recorder: Recorder
    eqn: JaxprEqn
    place: int
    """In its jaxpr. It tells apart tensors that get their noise on one line."""
    operands: list[Operand]
    callers: tuple[JaxprEqn, ...]

    @property
    def lineages(self) -> list[Lineage]:
        return [one.lineage for one in self.operands if one.lineage]

    @property
    def result(self) -> Any:
        """The shape and type of its first."""
        return self.eqn.outvars[0].aval

    @property
    def path(self) -> tuple[JaxprEqn, ...]:
        return *self.callers, self.eqn


@contextmanager
def recording(recorder: Recorder, path: tuple[JaxprEqn, ...]) -> Iterator[Recorder]:
    """Sites then take in the frames that traced `path`. Run nothing compiled meanwhile."""
    with recorder.paused():
        recorder.traced = _frames(path)
        try:
            yield recorder
        finally:
            recorder.traced = ()


def operation_of(eqn: JaxprEqn) -> Operation:
    return _OPERATIONS.get(eqn.primitive.name, Operation.OTHER)


def follow(equation: Equation) -> Lineage | None:
    """That of its results."""
    eqn, lineages, recorder = equation.eqn, equation.lineages, equation.recorder
    operation, first = operation_of(eqn), lineages[0].first
    if first.kind is SiteKind.ORDER:
        if eqn.primitive.name in ("slice", "dynamic_slice") and not first.spent:
            first.spent = True
            recorder.ending.sites[first.site].samples.append(equation.result.size / first.size)
        return None
    if not eqn.outvars or (eqn.primitive.name == "div" and equation.operands[1].lineage):
        operation = Operation.OTHER
    pairs = zip(eqn.invars, equation.operands, strict=True)
    others = [getattr(atom.aval, "size", 0) for atom, one in pairs if not one.lineage]
    size = getattr(equation.result, "size", 0) if eqn.outvars else 0
    with recorder.paused():
        lineage = recorder.follow(operation, lineages, others, size)
    return lineage if lineage and jax.dtypes.issubdtype(equation.result.dtype, np.inexact) else None


def meeting(equation: Equation) -> Callable[[Equation], list[Operand]] | None:
    """What handles it, if it adds noise to a value or makes coins of uniform draws."""
    operation, lineages = operation_of(equation.eqn), equation.lineages
    if operation not in (Operation.ADD, Operation.COMPARE) or len(lineages) != 1:
        return None
    if equation.eqn.invars[_place_of_noise(equation)].aval.size != equation.result.size:
        return None
    if operation is Operation.ADD:
        return _added if lineages[0].is_noise else None
    return _tossed if lineages[0].first.kind is SiteKind.UNIFORM else None


def shortcut(equation: Equation) -> Callable[[Equation], list[Operand]] | None:
    """NumPy scales a draw, which saves compiling a part for each tensor."""
    eqn = equation.eqn
    is_simple = eqn.primitive.name in _ON_THE_HOST and not (
        eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    )
    return _computed if is_simple and equation.lineages[0].is_noise else None


def _computed(equation: Equation) -> list[Operand]:
    return [Operand(_on_the_host(equation, _arrays(equation)), follow(equation))]


def _added(equation: Equation) -> list[Operand]:
    at, arrays = _place_of_noise(equation), np.broadcast_arrays(*_arrays(equation))
    noise, value = arrays[at], arrays[1 - at]
    with recording(equation.recorder, equation.path) as recorder:
        signed = flat(-noise if equation.eqn.primitive.name == "sub" else noise)
        held, after = recorder.add(equation.lineages[0], signed, flat(value), equation.place)
        noise = np.zeros_like(noise) if recorder.muted else noise
    if held is not None:
        value = held.reshape(value.shape).astype(value.dtype)
    return [Operand(_on_the_host(equation, (value, noise) if at else (noise, value)), after)]


def _tossed(equation: Equation) -> list[Operand]:
    at, arrays = _place_of_noise(equation), _arrays(equation)
    fallen, low = _on_the_host(equation, arrays), equation.eqn.primitive.name.startswith("l") != at
    with recording(equation.recorder, equation.path) as recorder:
        mask = recorder.toss_below(equation.lineages[0], arrays[at], arrays[1 - at], fallen, low)
        # Shapes are fixed, so a script may only count these coins, and shuffle to pick so many.
        recorder.sampled = mask if mask.ndim == 1 else None
    return [Operand(mask)]


def row_of(equation: Equation, operand: Operand, index: int) -> Operand:
    value, lineage = operand
    row = value[index] if _is_key(value) else np.asarray(value)[index, ...]
    return Operand(row, _rearranged(equation, [lineage], row.size))


def stacked(equation: Equation, rows: Sequence[Operand], result: Any) -> Operand:
    values = [one.value for one in rows]
    array: Any
    if _is_key(result):
        array = jax.numpy.stack(values)
    else:
        array = np.array(list(map(np.asarray, values)), result.dtype).reshape(result.shape)
    return Operand(array, _rearranged(equation, [one.lineage for one in rows], array.size))


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _rearranged(equation: Equation, given: list[Lineage | None], size: int) -> Lineage | None:
    lineages = [one for one in given if one and one.live and one.first.kind is not SiteKind.ORDER]
    with equation.recorder.paused():
        return (
            equation.recorder.follow(Operation.REARRANGE, lineages, (), size) if lineages else None
        )


def _place_of_noise(equation: Equation) -> int:
    return int(equation.operands[0].lineage is None)


def _arrays(equation: Equation) -> list[Any]:
    pairs = zip(equation.eqn.invars, equation.operands, strict=True)
    return [np.asarray(one.value, atom.aval.dtype) for atom, one in pairs]


def _on_the_host(equation: Equation, arrays: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        values = _ON_THE_HOST[equation.eqn.primitive.name](*arrays)
        return (
            np.asarray(values)
            .astype(equation.result.dtype, copy=False)
            .reshape(equation.result.shape)
        )


@lru_cache(maxsize=4096)
def _frames(equations: tuple[JaxprEqn, ...]) -> tuple[Any, ...]:
    """Like Python's own, from the innermost. Each traceback ends where its jaxpr was begun."""
    return tuple(
        SimpleNamespace(
            f_code=code,
            f_lasti=offset,
            f_lineno=traceback.code_addr2line(code, offset),
            f_globals={"__name__": _module_of(code.co_filename)},
        )
        for eqn in reversed(equations)
        if (traceback := eqn.source_info.traceback)
        for code, offset in zip(*traceback.raw_frames(), strict=True)
    )


@cache
def _module_of(file: str) -> str:
    modules = list(sys.modules.items())
    return next((name for name, one in modules if getattr(one, "__file__", None) == file), "?")
