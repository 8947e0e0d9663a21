"""Stand-ins for the samplers of NumPy and `random`, which take their draws from the tape.

SciPy, pandas and `secrets` draw through these.
"""

import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np

from dpaudit.audit.trace import distributions as known
from dpaudit.audit.trace.additions import followed
from dpaudit.audit.trace.distributions import Distribution
from dpaudit.audit.trace.tape import CallSite, Tape, playing

# These draw nothing, or draw through another method.
_NOT_SAMPLERS = ("seed", "get_state", "set_state", "spawn", "multivariate_normal")
_FOLLOWED = ("Laplace", "Gaussian", "discrete Laplace", "geometric", "exponential")
_FLOAT_BITS = 53
_Generator, _RandomState = np.random.Generator, np.random.RandomState
_SCRATCH: dict[type, Any] = {
    _Generator: np.random.default_rng(0),
    _RandomState: _RandomState(0),
    random.Random: random.Random(0),
    random.SystemRandom: random.Random(0),
}


@dataclass(slots=True)
class _Request:
    """One call of a sampler."""

    tape: Tape
    site: CallSite
    example: Callable[[], Any]
    """Makes the call on a generator of our own. That checks it, and shows the result's form."""

    def drawn(self, distribution: Distribution, location: Any = 0.0, scale: Any = 1.0) -> Any:
        like = self.example()
        shape = getattr(like, "shape", ())
        draw = self.tape.draw(self.site, distribution, shape, location, scale)
        if isinstance(like, np.ndarray):
            result = draw.result.reshape(shape).astype(like.dtype)
        else:
            result = type(like)(draw.result[0])
        if self.tape.follows_noise and distribution.name in _FOLLOWED:
            return followed(result, self.tape, draw)
        return result

    def indices(self, distribution: Distribution, size: Any) -> Any:
        shape = () if size is None else tuple(np.atleast_1d(size))
        return self.tape.draw(self.site, distribution, shape).result.reshape(shape).astype(np.intp)

    def order(self, count: int) -> Any:
        return np.argsort(self.tape.draw(self.site, known.SHUFFLE, (count,)).result, kind="stable")

    def below(self, count: int) -> int:
        """A float has too few bits for a wide range, so the low ones come from a checksum."""
        value = self.tape.draw(self.site, known.integers(count), ()).result
        spare = max(count.bit_length() - _FLOAT_BITS, 0)
        low = random.Random(value.tobytes()).getrandbits(spare) if spare else 0
        return min(int(value[0]) | low, count - 1)


def _located(distribution: Distribution) -> Callable[..., Any]:
    def sample(request: _Request, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return request.drawn(distribution, loc, scale)

    return sample


def _standard(distribution: Distribution) -> Callable[..., Any]:
    def sample(request: _Request, *args: Any, out: Any = None, **keywords: Any) -> Any:
        if out is not None:
            return NotImplemented
        single = any(one in (np.float32, "float32") for one in (*args[1:], keywords.get("dtype")))
        uniform = distribution is known.UNIFORM
        return request.drawn(known.SINGLE_UNIFORM if single and uniform else distribution)

    return sample


def _exponential(request: _Request, scale: Any = 1.0, size: Any = None) -> Any:
    return request.drawn(known.EXPONENTIAL, 0.0, scale)


def _uniform(request: _Request, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return request.drawn(known.UNIFORM, low, np.subtract(high, low))


def _geometric(request: _Request, p: Any, size: Any = None) -> Any:
    return request.drawn(known.geometric(float(p))) if np.ndim(p) == 0 and p > 0 else NotImplemented


def _binomial(request: _Request, n: Any, p: Any, size: Any = None) -> Any:
    if np.ndim(n) or n != 1:
        return NotImplemented
    if np.ndim(p) == 0:
        return request.drawn(known.choice([1 - p, p]))
    like = request.example()
    coins = request.tape.draw(request.site, known.UNIFORM, like.shape).result.reshape(like.shape)
    return (coins < np.asarray(p)).astype(like.dtype)


def _integers(
    request: _Request,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = None,
    endpoint: bool = False,
) -> Any:
    like = request.example()
    low, high = (0, low) if high is None else (low, high)
    if np.ndim(low) or np.ndim(high):
        return NotImplemented
    count = int(high) - int(low) + endpoint
    if size is None:
        return type(like)(int(low) + request.below(count))
    if count.bit_length() > _FLOAT_BITS:
        return NotImplemented
    return (int(low) + request.indices(known.integers(max(count, 1)), size)).astype(like.dtype)


def _choice(
    request: _Request, a: Any, size: Any = None, replace: bool = True, p: Any = None, **more: Any
) -> Any:
    like, items = request.example(), np.asarray(a)
    if not (count := len(items) if items.ndim else int(items)):
        return like
    if more or (size is not None and not replace and p is not None):
        return NotImplemented
    if replace or size is None:
        chosen = request.indices(known.integers(count) if p is None else known.choice(p), size)
    else:
        chosen = request.order(count)[: int(np.prod(size))].reshape(size)
    chosen = int(chosen) if size is None else chosen
    return items[chosen] if items.ndim else chosen


def _permutation(request: _Request, x: Any, axis: int = 0) -> Any:
    items = np.arange(x) if isinstance(x, int | np.integer) else np.asarray(x)
    return items.take(request.order(items.shape[axis]), axis)


def _shuffle(request: _Request, x: Any, axis: int = 0) -> Any:
    if isinstance(x, np.ndarray):
        x[...] = _permutation(request, x, axis)
    elif isinstance(x, list):
        x[:] = [x[place] for place in request.order(len(x))]
    else:
        return NotImplemented
    return None


_NUMPY: dict[str, Callable[..., Any]] = {
    "laplace": _located(known.LAPLACE),
    "normal": _located(known.GAUSSIAN),
    "gumbel": _located(known.GUMBEL),
    "logistic": _located(known.LOGISTIC),
    **dict.fromkeys(("standard_normal", "randn"), _standard(known.GAUSSIAN)),
    **dict.fromkeys(("random", "random_sample", "rand"), _standard(known.UNIFORM)),
    "standard_exponential": _standard(known.EXPONENTIAL),
    "exponential": _exponential,
    "uniform": _uniform,
    "geometric": _geometric,
    "binomial": _binomial,
    **dict.fromkeys(("integers", "randint"), _integers),
    "choice": _choice,
    "permutation": _permutation,
    "shuffle": _shuffle,
}


def _gauss(request: _Request, mu: float = 0.0, sigma: float = 1.0) -> Any:
    return request.drawn(known.GAUSSIAN, mu, sigma)


def _expovariate(request: _Request, lambd: float = 1.0) -> Any:
    return request.drawn(known.EXPONENTIAL, 0.0, 1 / lambd)


def _choices(
    request: _Request, population: Any, weights: Any = None, *, cum_weights: Any = None, k: int = 1
) -> Any:
    weights = list(weights) if weights is not None else np.ones(len(population))
    weights = weights if cum_weights is None else np.diff(cum_weights, prepend=0)
    _SCRATCH[random.Random].choices(population, weights, k=k)
    return [population[place] for place in request.indices(known.choice(weights), k)]


_RANDOM: dict[str, Callable[..., Any]] = {
    "random": _standard(known.UNIFORM),
    "getrandbits": lambda request, k: request.below(1 << k),
    "_randbelow": lambda request, n: request.below(n),
    **dict.fromkeys(("gauss", "normalvariate"), _gauss),
    "expovariate": _expovariate,
    "choices": _choices,
}
_MARKS = {kind: kind.random for kind in (_Generator, _RandomState, random.Random)}


def _stand_in(kind: Any, name: str, sample: Callable[..., Any] | None) -> Callable[..., Any]:
    original, scratch, mark = getattr(kind, name), _SCRATCH[kind], _MARKS.get(kind)

    @wraps(original)
    def owned(generator: Any, /, *args: Any, **keywords: Any) -> Any:
        if (tape := playing()) is None:
            return original(generator, *args, **keywords)
        site = tape.site()
        with tape.paused():
            if site is None:
                return original(generator, *args, **keywords)
            if mark and tape.reads_generators and not isinstance(generator, random.SystemRandom):
                tape.marks.append((site, mark(generator)))
            request = _Request(tape, site, partial(original, scratch, *args, **keywords))
            result = sample(request, *args, **keywords) if sample else NotImplemented
            if result is not NotImplemented:
                return result
            level = tape.draw(site, known.opaque(name, _checksum(args, keywords)), ()).result
            return original(kind(np.random.PCG64(level.view(np.uint32))), *args, **keywords)

    return owned


def _checksum(*arguments: Any) -> int:
    with suppress(Exception):
        return zlib.crc32(pickle.dumps(arguments))
    return 0


def stand_ins() -> Iterator[tuple[type, str, Callable[..., Any]]]:
    """Each class of generator, the name of a sampler in it, and what takes its place."""
    for kind in (_Generator, _RandomState):
        for name, method in vars(kind).items():
            if callable(method) and not name.startswith("_") and name not in _NOT_SAMPLERS:
                yield kind, name, _stand_in(kind, name, _NUMPY.get(name))
    for name, sample in _RANDOM.items():
        yield random.Random, name, _stand_in(random.Random, name, sample)
        if name in vars(random.SystemRandom):
            yield random.SystemRandom, name, _stand_in(random.SystemRandom, name, sample)


def scipy_stand_in(original: Callable[..., Any]) -> Callable[..., Any]:
    """SciPy adds its own location to a draw, which would pass for the target's addition."""

    @wraps(original)
    def rvs(self: Any, *args: Any, **keywords: Any) -> Any:
        name, tape = getattr(self, "name", ""), playing()
        if name not in ("laplace", "norm", "dlaplace") or tape is None or tape.site() is None:
            return original(self, *args, **keywords)
        generator = keywords.pop("random_state", None)
        generator = self.random_state if generator is None else generator
        if not isinstance(generator, _Generator | _RandomState):
            generator = np.random.RandomState(generator)
        if name == "dlaplace":
            return _discrete_laplace(generator, *args, **keywords)
        return (generator.normal if name == "norm" else generator.laplace)(*args, **keywords)

    return rvs


def _discrete_laplace(generator: Any, a: Any, loc: Any = 0, size: Any = None, **_: Any) -> Any:
    """One draw where it can be, in place of SciPy's two geometric ones."""
    size = (np.broadcast(a, loc).shape or None) if size is None else size
    success = -np.expm1(np.negative(a))
    if np.ndim(a) or not a > 0:
        return loc + generator.geometric(success, size) - generator.geometric(success, size)

    def sample(request: _Request, *_: Any) -> Any:
        return request.drawn(known.discrete_laplace(1 / float(a)), loc)

    kind = _Generator if isinstance(generator, _Generator) else _RandomState
    return _stand_in(kind, "geometric", sample)(generator, success, size)
