"""Noise that notes the value it is added to, and is a plain number or array in every other way.

Where the target converts it first, the addition is not seen, and the value seems not to move.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import numpy as np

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


def followed(noise: Any, tape: Tape, draw: Draw) -> Any:
    """What a sampler returned, in a form that reports its first addition to the tape."""
    shape = np.shape(noise)
    places = np.arange(len(draw.result)).reshape(shape) if shape else 0
    return _marked(noise, _Origin(tape, draw, places, 1.0))


def _marked(noise: Any, origin: _Origin) -> Any:
    marked: Any = noise.view(_NoiseArray) if np.ndim(noise) else _NoiseNumber(noise)
    marked.origin = origin
    return marked


def _plain(value: Any) -> Any:
    if isinstance(value, _NoiseArray):
        return value.view(np.ndarray)
    return float(value) if isinstance(value, _NoiseNumber) else value


def _combined(operation: Any, inputs: tuple[Any, ...], compute: Callable[[], Any]) -> Any:
    """The result of `compute`, which applies `operation` to the plain inputs."""
    origins = [one.origin if isinstance(one, _Noise) else None for one in inputs]
    live = [at for at, origin in enumerate(origins) if origin and origin.tape is playing()]
    if len(inputs) != 2 or len(live) != 1 or operation not in _OPERATORS:
        return compute()
    origin, other, first = origins[live[0]], _plain(inputs[1 - live[0]]), live == [0]
    assert origin is not None
    if type(other) in (np.ndarray, list) and np.asarray(other).dtype.kind in "biuf":
        other = np.array(other)  # An operation in place is about to overwrite it.
    elif not isinstance(other, _NUMBERS):
        return compute()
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
        if type(items) is not list or not items or type(items[0]) is not _NoiseNumber:
            return result
        origins: Any = [getattr(item, "origin", None) for item in items]
        if not all(origins) or result.shape != (len(items),) or result.dtype != np.float64:
            return result
        return _marked(result, _Origin(origins[0].tape, origins, np.arange(len(items)), 1.0))

    return array


class _Noise:
    origin: _Origin | None = None

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(map(_handles_ufuncs, inputs)):
            return NotImplemented  # pandas then comes back with its arrays.
        if written := options.get("out", ()):
            options["out"] = tuple(map(_plain, written))
        result = _combined(
            ufunc if method == "__call__" and "where" not in options else None,
            inputs,
            lambda: getattr(ufunc, method)(*map(_plain, inputs), **options),
        )
        if len(written) == 1 and result is not options["out"][0]:
            options["out"][0][...] = result
            result = result if isinstance(result, _Noise) else options["out"][0]
        for overwritten in written:
            if isinstance(overwritten, _Noise):
                overwritten.origin = None
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = _plain(self)
        return (np.array if np.ndim(plain) else float), (plain,)

    def __repr__(self) -> str:
        return repr(_plain(self))


def _handles_ufuncs(value: Any) -> bool:
    return hasattr(value, "__array_ufunc__") and not isinstance(value, np.ndarray | _Noise)


class _NoiseArray(_Noise, np.ndarray):
    def __getitem__(self, key: Any) -> Any:
        part, origin = _plain(self)[key], self.origin
        if origin is None:
            return part
        gain = origin.gain
        gain = np.broadcast_to(gain, self.shape)[key] if np.ndim(gain) else gain
        return _marked(part, origin._replace(places=origin.places[key], gain=gain))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        shaped, origin = _plain(self).reshape(*shape, **options), self.origin
        if origin is None or np.ndim(origin.gain):
            return shaped
        return _marked(shaped, origin._replace(places=origin.places.reshape(*shape, **options)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.origin = None
        _plain(self)[key] = value


def _arithmetic(operation: Any, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        inputs = (other, self) if reflected else (self, other)
        return _combined(operation, inputs, lambda: _OPERATORS[operation](*map(_plain, inputs)))

    return method


class _NoiseNumber(_Noise, float):
    __add__, __radd__ = _arithmetic(np.add), _arithmetic(np.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(np.subtract), _arithmetic(np.subtract, reflected=True)
    __mul__, __rmul__ = _arithmetic(np.multiply), _arithmetic(np.multiply, reflected=True)
    __truediv__ = _arithmetic(np.true_divide)
