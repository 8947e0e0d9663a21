"""Gives the recorder the draws of NumPy, of `random` and of the system."""

import os
import random
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np

from dpaudit.audit.runtime.patching import Method, looked_up_afresh, write_methods
from dpaudit.audit.training.pipeline.recording.log import SiteKind
from dpaudit.audit.training.pipeline.recording.numpy_noise import flat, followed, keeping_lineage
from dpaudit.audit.training.pipeline.recording.recorder import Recorder, active, digest
from dpaudit.audit.training.watch.hooks import after_import, is_users_file

# These draw nothing, or draw through another method.
_NOT_SAMPLERS = ("seed", "get_state", "set_state", "spawn", "multivariate_normal")
_LONGEST_SEED = 64
_Generator, _RandomState, _getrandbits = (
    np.random.Generator,
    np.random.RandomState,
    random.Random.getrandbits,
)


@dataclass(slots=True)
class _Call:
    """One call of a sampler."""

    recorder: Recorder
    site: int
    generator: Any
    original: Callable[..., Any]
    location: Any = None
    """What the sampler was asked to add its draw to."""

    def draw(self, *args: Any, **keywords: Any) -> Any:
        key = self.recorder.key(self.site, *self._own())
        if isinstance(self.generator, random.Random):
            return self.original(random.Random(key), *args, **keywords)
        kind = _Generator if isinstance(self.generator, _Generator) else _RandomState
        return self.original(kind(np.random.PCG64(key)), *args, **keywords)

    def order(self, count: int) -> Any:
        return self.recorder.order(self.site, *self._own(), count)

    def toss(self, count: Any, chances: Any) -> Any:
        key = self.recorder.key(self.site, *self._own())
        fallen = np.asarray(_Generator(np.random.PCG64(key)).random(count) < chances)
        return self.recorder.toss(fallen, chances, self.recorder.draws - 1, key)

    def batch(self, chosen: Any, population: int) -> Any:
        if np.ndim(chosen) != 1 or len(chosen) < 2:
            return chosen
        return (
            chosen[:-1]
            if self.recorder.shortens(self.site, chosen.tolist(), population)
            else chosen
        )

    @property
    def is_constant(self) -> bool:
        return self.site in self.recorder.plan.constant

    def _own(self) -> tuple[int, object]:
        generator = self.generator
        if isinstance(generator, random.SystemRandom):
            return self.recorder.entropy(self.site), None
        if isinstance(generator, random.Random):
            return _getrandbits(generator, 63), generator
        bits = generator._bit_generator
        return digest(bits.random_raw(), bits.random_raw()), bits


def _noise(call: _Call, values: Any, scale: Any = 1.0) -> Any:
    if call.is_constant or not np.all(scale):
        return values * 0 if call.is_constant else values
    return followed(values, call.recorder.drew(call.site, flat(values / scale)))


def _located(call: _Call, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    shape = np.broadcast_shapes(np.shape(loc), np.shape(scale)) or None
    call.location = None if type(loc) in (int, float) and not loc else np.asarray(loc)[()]
    return _noise(call, call.draw(0.0, scale, shape if size is None else size), np.asarray(scale))


def _gauss(call: _Call, mu: float = 0.0, sigma: float = 1.0) -> Any:
    call.location = mu or None
    return _noise(call, call.draw(0.0, sigma), sigma)


def _standard_normal(call: _Call, *args: Any, **keywords: Any) -> Any:
    return _noise(call, call.draw(*args, **keywords))


def _levels(call: _Call, values: Any, low: Any = 0.0, high: Any = 1.0) -> Any:
    if call.is_constant or np.ndim(low) or np.ndim(high):
        return values * 0 + (low + 3 * high) / 4 if call.is_constant else values
    return followed(values, call.recorder.drew(call.site, flat(values), (low, high)))


def _random(call: _Call, *args: Any, **keywords: Any) -> Any:
    return _levels(call, call.draw(*args, **keywords))


def _uniform(call: _Call, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _levels(call, call.draw(low, high, size), low, high)


def _binomial(call: _Call, n: Any, p: Any, size: Any = None) -> Any:
    if np.ndim(n) == 0 and n == 1:
        heads = call.toss(np.shape(p) if size is None else size, p).astype(np.int64)
        return heads if heads.ndim else int(heads)
    if np.ndim(n) or np.ndim(p) or size is not None:
        return call.draw(n, p, size)
    call.recorder.sampled = call.toss(n, p)
    return int(call.recorder.sampled.sum())


def _integers(
    call: _Call, low: Any, high: Any = None, size: Any = None, *args: Any, **keywords: Any
) -> Any:
    values = call.draw(low, high, size, *args, **keywords)
    if call.is_constant and np.size(values) > 1:
        return np.full_like(values, values.flat[0])
    return call.batch(values, int(np.max(low if high is None else np.subtract(high, low))))


def _choice(
    call: _Call, a: Any, size: Any = None, replace: bool = True, p: Any = None, **more: Any
) -> Any:
    items = np.asarray(a) if np.ndim(a) else np.arange(a)
    count, sampled = len(items), call.recorder.sampled
    if not replace and p is None and isinstance(size, int | np.integer) and 0 <= size <= count:
        is_poisson = sampled is not None and (len(sampled), sampled.sum()) == (count, size)
        if is_poisson or 2 * size > count:
            return items[call.order(count)[:size]]
    if p is not None and size is None:
        call.recorder.ending.sites[call.site].kind = SiteKind.OTHER  # The exponential mechanism.
    return call.batch(call.draw(a, size, replace, p, **more), count)


class _Order(np.ndarray):
    """A shuffle, whose start may be taken as a batch."""

    samples: list[float] | None = None

    def __getitem__(self, key: Any) -> Any:
        self.samples = note_sample(self.samples, key, len(self))
        return self.view(np.ndarray)[key]


def note_sample(samples: list[float] | None, key: Any, count: int) -> list[float] | None:
    """Returns `samples` for as long as no start of the shuffle has been taken."""
    if samples is None or not isinstance(key, slice) or key.start or not count:
        return samples
    samples.append(len(range(count)[key]) / count)
    return None


def _permutation(call: _Call, x: Any, axis: int = 0) -> Any:
    items = np.arange(x) if isinstance(x, int | np.integer) else np.asarray(x)
    shuffled = items.take(call.order(items.shape[axis]), axis)
    if isinstance(x, int | np.integer):
        (shuffled := shuffled.view(_Order)).samples = call.recorder.ending.sites[call.site].samples
    return shuffled


def _shuffle(call: _Call, x: Any, axis: int = 0) -> None:
    if isinstance(x, np.ndarray):
        x[...] = _permutation(call, x, axis)
    elif isinstance(x, list):
        x[:] = [x[place] for place in call.order(len(x))]
    else:
        call.draw(x)


def _sample(call: _Call, population: Any, k: int, **more: Any) -> Any:
    chosen = call.draw(population, k, **more)
    return chosen[: len(call.batch(np.arange(k), len(population)))]


_Handlers = dict[str, tuple[SiteKind, Callable[..., Any]]]
_NUMPY: _Handlers = {
    "normal": (SiteKind.GAUSSIAN, _located),
    "laplace": (SiteKind.LAPLACE, _located),
    **dict.fromkeys(("standard_normal", "randn"), (SiteKind.GAUSSIAN, _standard_normal)),
    **dict.fromkeys(("random", "random_sample", "rand"), (SiteKind.UNIFORM, _random)),
    "uniform": (SiteKind.UNIFORM, _uniform),
    "binomial": (SiteKind.UNIFORM, _binomial),
    **dict.fromkeys(("integers", "randint"), (SiteKind.INDICES, _integers)),
    "choice": (SiteKind.INDICES, _choice),
    "permutation": (SiteKind.ORDER, _permutation),
    "shuffle": (SiteKind.ORDER, _shuffle),
}
_RANDOM: _Handlers = {
    "random": (SiteKind.UNIFORM, _random),
    **dict.fromkeys(("gauss", "normalvariate"), (SiteKind.GAUSSIAN, _gauss)),
    "getrandbits": (SiteKind.SEED, _Call.draw),
    **dict.fromkeys(("randrange", "choice"), (SiteKind.INDICES, _Call.draw)),
    "sample": (SiteKind.INDICES, _sample),
    "shuffle": (SiteKind.ORDER, _shuffle),
}


def _stand_in(
    original: Any, kind: SiteKind, handler: Callable[..., Any], seeded: Any = None
) -> Callable[..., Any]:
    """`seeded` takes the place of an `original` that cannot be given a key."""

    @wraps(original)
    def sampler(generator: Any, /, *args: Any, **keywords: Any) -> Any:
        if (recorder := active()) is None:
            return original(generator, *args, **keywords)
        with recorder.paused():
            if (site := recorder.site(kind)) is None:
                return original(generator, *args, **keywords)
            call = _Call(recorder, site, generator, seeded or original)
            result = handler(call, *args, **keywords)
        return result if call.location is None else call.location + result

    return sampler


def _from_the_system(original: Any) -> Any:
    @wraps(original)
    def drawn(size: int) -> Any:
        if recorder := active():
            with recorder.paused():
                if site := recorder.site(
                    SiteKind.SEED if size <= _LONGEST_SEED else SiteKind.OTHER
                ):
                    return random.Random(recorder.key(site, recorder.entropy(site))).randbytes(size)
        return original(size)

    return drawn


def noting_seed(original: Any, generator_of: Callable[[Any], object]) -> Any:
    """For a function that seeds a generator, which `generator_of` finds from its result."""

    @wraps(original)
    def seed(*args: Any, **keywords: Any) -> Any:
        result, frame = original(*args, **keywords), sys._getframe(1)
        while frame.f_back and not is_users_file(frame.f_code.co_filename):
            frame = frame.f_back
        if recorder := active():
            recorder.seeded_at[id(generator_of(result))] = frame.f_code.co_filename, frame.f_lineno
        return result

    return seed


def install() -> None:
    """For good, since the process ends with the run."""
    methods: list[Method] = [
        (kind, name, _stand_in(method, *_NUMPY.get(name, (SiteKind.OTHER, _Call.draw))))
        for kind in (_Generator, _RandomState)
        for name, method in vars(kind).items()
        if callable(method) and not name.startswith("_") and name not in _NOT_SAMPLERS
    ]
    for kind in (random.Random, random.SystemRandom):
        for name in _RANDOM.keys() & (dir(kind) if kind is random.Random else vars(kind)):
            own, seeded = getattr(kind, name), getattr(random.Random, name)
            methods.append((kind, name, _stand_in(own, *_RANDOM[name], seeded)))
    write_methods(methods)
    names = {name for _, name, _ in methods}
    for module in (np.random, random, secrets):
        for name, value in list(vars(module).items()):
            if hasattr(value, "__self__") and getattr(value, "__name__", None) in names:
                setattr(module, name, looked_up_afresh(value))
    wrap(os, "urandom", _from_the_system)
    wrap(random, "_urandom", _from_the_system)
    shared = np.random.get_bit_generator()  # type: ignore[attr-defined]
    wrap(np.random, "seed", partial(noting_seed, generator_of=lambda _: shared))
    wrap(np.random, "default_rng", partial(noting_seed, generator_of=lambda g: g.bit_generator))
    wrap(random, "seed", partial(noting_seed, generator_of=lambda _: random._inst))
    after_import("scipy.linalg", partial(_follow, "scipy.linalg", "solve", "solve_triangular"))
    after_import("scipy.signal", partial(_follow, "scipy.signal", "lfilter"))
    _follow("numpy", "array", "asarray", only_for_users=True)


def wrap(home: Any, name: str, make: Callable[[Any], Any]) -> None:
    setattr(home, name, make(getattr(home, name)))


def _follow(module: str, *names: str, only_for_users: bool = False) -> None:
    """A library that asks for a plain array must get one."""

    def make(original: Any) -> Any:
        keeping = keeping_lineage(original)

        @wraps(original)
        def call(*args: Any, **keywords: Any) -> Any:
            own = not only_for_users or is_users_file(sys._getframe(1).f_code.co_filename)
            return (keeping if own else original)(*args, **keywords)

        return call

    for name in names:
        wrap(sys.modules[module], name, make)
