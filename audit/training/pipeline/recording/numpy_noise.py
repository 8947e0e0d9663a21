"""NumPy's noise, as arrays and numbers that tell the recorder what is done with them."""

import operator
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np

from dpaudit.audit.training.pipeline.recording.following import Lineage, Operation
from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, active

_NAMES = {
    Operation.ADD: "add subtract",
    Operation.SCALE: "multiply divide",
    Operation.REARRANGE: "negative positive reshape ravel squeeze expand_dims transpose moveaxis "
    "copy stack vstack concatenate split array_split roll flip diff take sum mean cumsum astype "
    "atleast_1d broadcast_to array asarray shape size ndim result_type",
    Operation.PRODUCT: "matmul dot tensordot einsum solve solve_triangular lfilter",
    Operation.COMPARE: "less less_equal greater greater_equal",
}
_OPERATIONS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_NUMBERS = (int, float, np.number, np.bool_)


def followed(values: Any, lineage: Lineage | None) -> Any:
    """`values`, in a form that carries `lineage`."""
    if lineage is None:
        return values
    if type(values) is list:
        return [followed(one, lineage) for one in values]
    result: Any
    if isinstance(values, float | np.floating):
        result = FollowedNumber(values)
    elif type(values) is np.ndarray and values.dtype.kind == "f":
        result = values.view(FollowedArray)
    else:
        return values
    result.lineage = lineage
    return result


def lineage_of(value: Any) -> Lineage | None:
    """Of an array from any library."""
    lineage = getattr(value, "lineage", None) if hasattr(type(value), "lineage") else None
    return lineage if isinstance(lineage, Lineage) and lineage.live else None


def flat(values: Any) -> Any:
    """As floats, in the form that the recorder takes."""
    values = np.ravel(values)
    return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)


def _plain(value: Any) -> Any:
    if isinstance(value, FollowedArray):
        return value.view(np.ndarray)
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return float(value) if isinstance(value, FollowedNumber) else value


def _applied(name: str, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    """`function` of the plain inputs, with all that the recorder makes of it."""
    given = [one for each in inputs for one in (each if type(each) in (list, tuple) else [each])]
    lineages = list(filter(None, map(lineage_of, given)))
    plain, operation = _plain(inputs), _OPERATIONS.get(name, Operation.OTHER)
    if not lineages or (recorder := active()) is None:
        return function(*plain)
    with recorder.paused():
        at = int(lineage_of(inputs[0]) is None)
        is_pair = len(inputs) == 2 and operation in (Operation.ADD, Operation.COMPARE)
        if is_pair and len(lineages) == 1 and lineage_of(inputs[at]):
            lineage, noise, other = lineages[0], plain[at], np.asarray(plain[1 - at])
            if other.dtype.kind in "biuf" and np.size(noise) == np.broadcast(noise, other).size:
                if operation is Operation.ADD and lineage.is_noise:
                    return _added(recorder, function, plain, at, lineage, name == "subtract")
                if operation is Operation.COMPARE and lineage.first.kind is SiteKind.UNIFORM:
                    low, fallen = name.startswith("less") != at, np.asarray(function(*plain))
                    return recorder.toss_below(lineage, np.asarray(noise), other, fallen, low)[()]
        result = function(*plain)
        others = [one.size for one in given if isinstance(one, np.ndarray) and not lineage_of(one)]
        if name == "divide" and at:
            operation = Operation.OTHER
        size = getattr(result, "size", 1 if isinstance(result, float) else 0)
        if isinstance(result, tuple | int | np.dtype):
            return result
        return followed(result, recorder.follow(operation, lineages, others, size))


def _added(
    recorder: Recorder,
    function: Callable[..., Any],
    inputs: Any,
    at: int,
    lineage: Lineage,
    subtracts: bool,
) -> Any:
    noise, value = np.broadcast_arrays(inputs[at], inputs[1 - at])
    held, after = recorder.add(lineage, flat(-noise if subtracts else noise), flat(value))
    if held is not None:
        held = held.reshape(value.shape) if value.ndim else float(held[0])
        own = inputs[at] * 0 if recorder.muted else inputs[at]
        inputs = (held, own) if at else (own, held)
    return followed(function(*inputs), after)


def keeping_lineage(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a linear function that would make a plain array of what it is given."""

    @wraps(original)
    def call(*args: Any, **keywords: Any) -> Any:
        for one in args:
            first = one[0] if type(one) is list and one else one
            if isinstance(first, _Followed) or lineage_of(first):
                return _applied(original.__name__, partial(original, **keywords), args)
        return original(*args, **keywords)

    return call


class _Followed:
    lineage: Lineage | None = None

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(map(_handles_ufuncs, inputs)):
            return NotImplemented  # pandas then comes back with its arrays.
        name = ufunc.__name__ if method == "__call__" else "sum" if ufunc is np.add else ""
        if written := options.get("out", ()):
            options["out"] = _plain(written)
        result = _applied(name, partial(getattr(ufunc, method), **options), inputs)
        if len(written) == 1 and isinstance(written[0], FollowedArray):
            written[0].lineage = lineage_of(result)
            return written[0]
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = _plain(self)
        return (np.array if isinstance(plain, np.ndarray) else float), (plain,)

    def __repr__(self) -> str:
        return repr(_plain(self))


def _handles_ufuncs(value: Any) -> bool:
    return bool(getattr(value, "__array_ufunc__", None)) and not isinstance(
        value, np.ndarray | _Followed
    )


def _method(name: str, operation: str | None = None) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **keywords: Any) -> Any:
        call = partial(getattr(np.ndarray, name), **keywords)
        return _applied(operation or name, call, (self, *args))

    return method


class FollowedArray(_Followed, np.ndarray):
    """Any method that is not named here gives an array with no lineage."""

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        plain = {name: _plain(value) for name, value in keywords.items()}
        return _applied(function.__name__, partial(function, **plain), args)

    def __setitem__(self, key: Any, value: Any) -> None:
        lineages = list(filter(None, map(lineage_of, (self, value))))
        if (recorder := active()) and lineages:
            self.lineage = recorder.follow(Operation.REARRANGE, lineages, (), -1)
        _plain(self)[key] = _plain(value)

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    __getitem__, flatten = _method("__getitem__", "take"), _method("flatten", "ravel")
    reshape, ravel, squeeze, copy, astype, dot, transpose = map(
        _method, ("reshape", "ravel", "squeeze", "copy", "astype", "dot", "transpose")
    )
    T = property(transpose)


def _arithmetic(name: str, function: Any, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        return _applied(name, function, (other, self) if reflected else (self, other))

    return method


class FollowedNumber(_Followed, float):
    """A single draw."""

    __add__ = _arithmetic("add", operator.add)
    __radd__ = _arithmetic("add", operator.add, reflected=True)
    __sub__ = _arithmetic("subtract", operator.sub)
    __rsub__ = _arithmetic("subtract", operator.sub, reflected=True)
    __mul__ = __rmul__ = _arithmetic("multiply", operator.mul)
    __truediv__ = _arithmetic("divide", operator.truediv)
    __lt__, __le__ = _arithmetic("less", operator.lt), _arithmetic("less", operator.le)
    __gt__, __ge__ = _arithmetic("greater", operator.gt), _arithmetic("greater", operator.ge)

    def __getattr__(self, name: str) -> Any:
        """The sampler may have given one of NumPy's numbers."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(np.float64(float(self)), name)
