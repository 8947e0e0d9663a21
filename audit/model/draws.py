"""Sees the arrays that training draws at random, and can put a layer's start in their place."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dpaudit.attacks.models.signals import Floats
from dpaudit.audit.model.trainer import call
from dpaudit.audit.runtime.patching import Method, Patch, Site, looked_up_afresh, replaced_methods

# `rand`, `randn` and the old `random` call on these.
_OLD_SAMPLERS = ("normal", "standard_normal", "laplace", "uniform", "random_sample")
_SAMPLERS = {
    np.random.Generator: ("normal", "standard_normal", "laplace", "uniform", "random"),
    np.random.RandomState: _OLD_SAMPLERS,
}

Watcher = Callable[[Any, str, FrameType], None]
"""Gets a fresh array or tensor, which it may overwrite, then its sampler and its caller."""
_watchers: list[Watcher] = []


class Origin(NamedTuple):
    """What tells a draw from others in any run: its shape, and the lines that led to it."""

    shape: tuple[int, ...]
    lines: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, values: Any, frame: FrameType | None) -> "Origin":
        lines = []
        while frame and frame.f_code is not call.__code__:
            lines.append((frame.f_code.co_name, frame.f_lineno))
            frame = frame.f_back
        return cls(tuple(values.shape), tuple(lines))

    @property
    def innermost(self) -> "Origin":
        """The same for all callers of one function."""
        return self._replace(lines=self.lines[:1])


@dataclass(frozen=True)
class DrawnLayer:
    """A draw, and the values from `seed` that stand in for it.

    Attributes:
        by_input: Whether it has a row for each of the layer's inputs, and not for each output.
        gain: The factor by which training turns the draw into weights.
        reversed: How many of its first outputs, and of its first inputs, stand in reverse order.
    """

    origin: Origin
    centre: float
    spread: float
    seed: int
    by_input: bool = True
    gain: float = 1.0
    reversed: tuple[int, int] = (0, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        """Outputs, and then inputs."""
        return (*self.origin.shape, 1)[:2][:: -1 if self.by_input else 1]

    def stand_in(self) -> Floats:
        values = np.random.default_rng(self.seed).normal(size=self.origin.shape) * self.spread
        self.as_weights(values)[...] = self.reordered(self.as_weights(values))
        return values

    def reordered(self, weights: Floats) -> Floats:
        """Twice gives the weights as they were."""
        orders = (np.r_[:n][::-1] for n in self.reversed)
        whole = (np.r_[order, len(order) : n] for order, n in zip(orders, self.shape, strict=True))
        return np.asarray(weights[np.ix_(*whole)])

    def as_weights(self, values: NDArray[Any]) -> NDArray[Any]:
        """Values in the order of the draw, with a row for each output."""
        return values.reshape(self.shape[::-1]).T if self.by_input else values.reshape(self.shape)


@contextmanager
def draws_watched(watcher: Watcher) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        with _FUNCTIONS.applied(), replaced_methods(_methods()):
            yield
    finally:
        _watchers.pop()


@contextmanager
def layers_drawn_as(
    layers: Sequence[DrawnLayer], factors: Mapping[tuple[int, ...], float], drawn: dict[Any, Any]
) -> Iterator[None]:
    """Each stands in for one draw, times the factor for its shape. `drawn` gets the weights."""
    waiting = list(layers)

    def overwrite(values: Any, sampler: str, frame: FrameType) -> None:
        alike = (one for one in waiting if one.origin.shape == tuple(values.shape))
        if layer := next((one for one in alike if one.origin == Origin.of(values, frame)), None):
            waiting.remove(layer)
            chosen = layer.stand_in() * factors.get(layer.shape, 1.0)
            drawn[layer] = layer.as_weights(chosen * layer.gain)
            if isinstance(values, np.ndarray):
                values[...] = chosen + layer.centre
            else:
                values.data.copy_(sys.modules["torch"].as_tensor(chosen + layer.centre))

    with draws_watched(overwrite):
        yield


@cache
def _watched(sampler: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(sampler)
    def sample(*args: Any, **keywords: Any) -> Any:
        values = sampler(*args, **keywords)
        if _watchers and getattr(values, "ndim", 0) > 0:
            is_relayed = sys._getframe(1).f_globals.get("__name__") == looked_up_afresh.__module__
            _watchers[-1](values, sampler.__name__, sys._getframe(1 + is_relayed))
        return values

    return sample


def _methods() -> list[Method]:
    named = ((kind, name) for kind, names in _SAMPLERS.items() for name in names)
    return [(kind, name, _watched(getattr(kind, name))) for kind, name in named]


def _functions() -> Iterator[Site]:
    yield from ((np.random, name, looked_up_afresh) for name in _OLD_SAMPLERS)
    if torch := sys.modules.get("torch"):
        yield from ((torch, name, _watched) for name in ("normal", "randn", "randn_like", "rand"))
        inits = "normal_", "uniform_", "trunc_normal_"
        yield from ((torch.nn.init, name, _watched) for name in inits)


_FUNCTIONS = Patch(_functions)
