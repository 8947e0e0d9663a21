"""Noise that notes the value it is added to, and is a plain number or array in every other way.

Where the target converts it first, the addition is not seen, and the value seems not to move.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import numpy as np

from dpaudit.audit.trace.distributions import two_sided
from dpaudit.audit.trace.tape import Draw, Tape, playing

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_OPERATORS = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
}


class _Origin(NamedTuple):
    """The noise is `gain` times these places of a draw."""

    tape: Tape
    draw: Draw | list["_Origin"]
    """A list for an array that the target has made of single draws."""
    places: Any
    gain: Any


class _Half(NamedTuple):
    """A whole draw of one-sided noise, which hides nothing until another is taken from it."""

    tape: Tape
    draw: Draw
    sign: float = 1.0
    base: Any = None
    """What it has been added to."""


def followed(noise: Any, tape: Tape, draw: Draw) -> Any:
    """What a sampler returned, in a form that reports its first addition to the tape."""
    if two_sided(draw.distribution):
        return _marked(noise, _Half(tape, draw))
    return _marked(noise, _whole_of(noise, tape, draw, 1.0))


def _whole_of(noise: Any, tape: Tape, draw: Draw, gain: float) -> _Origin:
    shape = np.shape(noise)
    places = np.arange(len(draw.result)).reshape(shape) if shape else 0
    return _Origin(tape, draw, places, gain)


def _marked(noise: Any, origin: _Origin | _Half) -> Any:
    number = _NoiseWhole if isinstance(noise, int | np.integer) else _NoiseNumber
    marked: Any = noise.view(_NoiseArray) if np.ndim(noise) else number(noise)
    marked.origin = origin
    return marked


def is_followed(value: Any) -> bool:
    return isinstance(value, _Noise) and value.origin is not None


def plain(value: Any) -> Any:
    if isinstance(value, _NoiseArray):
        return value.view(np.ndarray)
    if isinstance(value, _NoiseWhole):
        return int(value)
    return float(value) if isinstance(value, _NoiseNumber) else value


def _operand(value: Any) -> Any:
    """None unless it holds numbers. It is a copy, as an operation in place would overwrite it."""
    if type(value := plain(value)) in (np.ndarray, list):
        return np.array(value) if np.asarray(value).dtype.kind in "biuf" else None
    return value if isinstance(value, _NUMBERS) else None


def _combined(operation: Any, inputs: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
    """The result of `compute`, which applies `operation` to the plain inputs."""
    origins = [one.origin if isinstance(one, _Noise) else None for one in inputs]
    origins = [origin if origin and origin.tape is playing() else None for origin in origins]
    live = [at for at, origin in enumerate(origins) if isinstance(origin, _Origin)]
    if len(inputs) != 2 or operation not in _OPERATORS:
        return compute()
    if not live and any(origins) and operation in (np.add, np.subtract):
        return _of_halves(inputs, origins, 1.0 if operation is np.add else -1.0, compute)
    if len(live) != 1 or (other := _operand(inputs[1 - live[0]])) is None:
        return compute()
    origin, first = origins[live[0]], live == [0]
    assert isinstance(origin, _Origin)
    result = compute()
    if np.shape(result) != np.shape(origin.places):
        return result
    if operation is np.add or operation is np.subtract:
        gain = origin.gain if operation is np.add else -origin.gain
        return _added(origin, gain, other, result)
    if operation is np.multiply or first:
        gain = _OPERATORS[operation](origin.gain, np.asarray(other, dtype=np.float64))
        return _marked(result, origin._replace(gain=gain))
    return result


def _of_halves(inputs: Any, origins: Any, sign: float, compute: Callable[[], Any]) -> Any:
    """A sum with one-sided noise. It counts as an addition once both halves are in it."""
    halves, bases = [], []
    for value, half, own in zip(inputs, origins, (1.0, sign), strict=True):
        base = half.base if half else _operand(value)
        if base is not None:
            bases.append(own * np.asarray(base, dtype=np.float64))
        elif not half:
            return compute()
        halves += [half._replace(sign=own * half.sign)] if half else []
    result, one, other = compute(), halves[0], halves[-1]
    if any(np.size(result) != len(half.draw.result) for half in halves):
        return result
    if one is other:
        return _marked(result, one._replace(base=sum(bases)))
    if one.sign == other.sign or not (draw := one.tape.subtracted(one.draw, other.draw)):
        return result
    origin = _whole_of(result, one.tape, draw, one.sign if draw is one.draw else other.sign)
    # Code often takes 1 from each geometric draw.
    if not bases or (len(bases) == 2 and not np.any(sum(bases))):
        return _marked(result, origin)
    return _added(origin, origin.gain, sum(bases), result)


def _added(origin: _Origin, gain: Any, other: Any, total: Any) -> Any:
    if isinstance(origin.draw, Draw):
        return origin.tape.added(origin.draw, origin.places, gain, other, total)
    totals = [
        _added(origin.draw[place], origin.draw[place].gain * own, value, noisy)
        for place, own, value, noisy in np.broadcast(origin.places, gain, other, total)
    ]
    return np.reshape(totals, np.shape(total))[()]


def gathering(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `np.array`, so that a list of single draws is still followed."""

    @wraps(original)
    def array(*args: Any, **keywords: Any) -> Any:
        result, items = original(*args, **keywords), args[0] if args else None
        if type(items) is not list or not items or not isinstance(items[0], _NoiseScalar):
            return result
        origins: Any = [getattr(item, "origin", None) for item in items]
        single = all(isinstance(origin, _Origin) for origin in origins)
        if not single or result.shape != (len(items),) or result.dtype != type(plain(items[0])):
            return result
        return _marked(result, _Origin(origins[0].tape, origins, np.arange(len(items)), 1.0))

    return array


class _Noise:
    origin: _Origin | _Half | None = None

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(map(_handles_ufuncs, inputs)):
            return NotImplemented  # pandas then comes back with its arrays.
        if written := options.get("out", ()):
            options["out"] = tuple(map(plain, written))
        result = _combined(
            ufunc if method == "__call__" and "where" not in options else None,
            inputs,
            lambda: getattr(ufunc, method)(*map(plain, inputs), **options),
        )
        if len(written) == 1 and result is not options["out"][0]:
            options["out"][0][...] = result
            result = result if isinstance(result, _Noise) else options["out"][0]
        for overwritten in written:
            if isinstance(overwritten, _Noise):
                overwritten.origin = None
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        value = plain(self)
        return (np.array if np.ndim(value) else type(value)), (value,)

    def __repr__(self) -> str:
        return repr(plain(self))


def _handles_ufuncs(value: Any) -> bool:
    return hasattr(value, "__array_ufunc__") and not isinstance(value, np.ndarray | _Noise)


class _NoiseArray(_Noise, np.ndarray):
    def __getitem__(self, key: Any) -> Any:
        part, origin = plain(self)[key], self.origin
        if not isinstance(origin, _Origin):
            return part
        gain = origin.gain
        gain = np.broadcast_to(gain, self.shape)[key] if np.ndim(gain) else gain
        return _marked(part, origin._replace(places=origin.places[key], gain=gain))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        shaped, origin = plain(self).reshape(*shape, **options), self.origin
        if not isinstance(origin, _Origin) or np.ndim(origin.gain):
            return shaped
        return _marked(shaped, origin._replace(places=origin.places.reshape(*shape, **options)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.origin = None
        plain(self)[key] = value


def _arithmetic(operation: Any, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        inputs = (other, self) if reflected else (self, other)
        return _combined(operation, inputs, lambda: _OPERATORS[operation](*map(plain, inputs)))

    return method


class _NoiseScalar(_Noise):
    __add__, __radd__ = _arithmetic(np.add), _arithmetic(np.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(np.subtract), _arithmetic(np.subtract, reflected=True)
    __mul__, __rmul__ = _arithmetic(np.multiply), _arithmetic(np.multiply, reflected=True)
    __truediv__ = _arithmetic(np.true_divide)


class _NoiseNumber(_NoiseScalar, float):
    pass


class _NoiseWhole(_NoiseScalar, int):
    pass
