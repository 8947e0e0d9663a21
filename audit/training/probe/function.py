"""Runs trials on a plain step(parameters, batch) function, in this process."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from dpaudit.attacks.gradients.dependence import StepSeries
from dpaudit.attacks.gradients.step import (
    Array,
    Batch,
    ChannelKind,
    StepChannel,
    StepFailedError,
    Update,
)
from dpaudit.audit.core.errors import InputError
from dpaudit.audit.runtime import seeding
from dpaudit.audit.runtime.clock import stoppable
from dpaudit.audit.runtime.targets import failure, unwrapped
from dpaudit.audit.training.arrays import is_tensor, named_leaves, tensors_in, to_numpy
from dpaudit.audit.training.probe.batches import Sliced
from dpaudit.audit.training.probe.control import TrialControl, noting_overflows
from dpaudit.audit.training.watch.hooks import Line

_ROOT = "parameters"


class StepFunction:
    """The user's function as a `Step`."""

    def __init__(self, step: Callable[..., Any], parameters: Any, records: Any) -> None:
        if not callable(step):
            raise InputError(f"The step is {step!r}. Give a function step(parameters, batch).")
        self.target, self.parameters, self.maker = step, parameters, Sliced(records)
        self.records, self.calls = self.maker.records, 0
        if self.records < 2:
            raise InputError(
                "The data must be arrays with the same length, of at least 2, along their "
                "first axis. Give an array, or a tuple or dict of arrays."
            )
        self.size = sum(
            one.size for c, one in _read(parameters).items() if c.kind is ChannelKind.WEIGHT
        )
        if not self.size:
            raise InputError("The parameters hold no array of floats. Give the model's weights.")
        self.control = TrialControl(())
        code = getattr(inspect.unwrap(unwrapped(step)), "__code__", None)
        self.line: Line | None = code and (code.co_filename, code.co_firstlineno)
        self._takes = inspect.signature(step).parameters.keys() & {"rng", "seed"}
        self.takes_randomness = bool(self._takes)

    @contextmanager
    def in_control(self) -> Iterator[None]:
        """Call it once the step has run, and so has imported its libraries."""
        self.control = TrialControl(one for _, one in seeding.generators(self.target))
        models = []
        if "torch" in sys.modules:
            from dpaudit.audit.training.watch.inventory import Inventory

            models = Inventory(roots=[self.target]).models
        with self.control.set_aside(), self.control.take(tensors_in(self.parameters), models):
            yield

    def __call__(self, batch: Batch, seed: int, /) -> Update:
        self.control.reseed(seed)
        return self.run(batch, seed)[1]

    def excused(self, batch: Batch) -> bool | None:
        """Whether the canary makes the step overflow. None if it may, where that cannot be seen."""
        assert batch.canary is not None
        if self._overflows(batch) - self._overflows(batch.without_canary()):
            return True
        unseen = batch.canary.change != "none" and sys.modules.keys() & {"jax", "tensorflow"}
        return None if unseen else False

    def series(self, series: StepSeries, /) -> Array:
        """Each step gets the parameters that the last one returned, but for those rewound."""
        start, rows, offered = self.parameters, [], 0
        old = named_leaves(start, _ROOT)[0]
        rewound = {channel.name: old[channel.name] for channel in series.rewound}
        try:
            for batch, seed in series.steps:
                if seed is not None:
                    self.control.reseed(seed)
                offered = _next_seed(offered) if seed is None else seed
                after, update = self.run(batch, offered)
                rows.append(series.read(update))
                leaves, rebuild = named_leaves(after, _ROOT)
                self.parameters = rebuild(rewound.get(name, one) for name, one in leaves.items())
        finally:
            self.parameters = start
        return np.array(rows)

    def _overflows(self, batch: Batch) -> set[tuple[int, str]]:
        places: set[tuple[int, str]] = set()
        self.run(batch, 0, noting_overflows(places))
        return places

    def run(
        self, batch: Batch, seed: int, watch: AbstractContextManager[Any] | None = None
    ) -> tuple[Any, Update]:
        self.calls += 1
        offers = {"rng": np.random.Generator(np.random.PCG64(seed)), "seed": seed % 2**31}
        leaves, rebuild = named_leaves(self.parameters, _ROOT)
        given = rebuild(map(_copy, leaves.values())), self.maker.make(batch)
        try:
            with watch or np.errstate(all="ignore"), stoppable():
                after = self.target(*given, **{name: offers[name] for name in self._takes})
        except Exception as error:
            raise StepFailedError(failure(error)) from error
        old, new = _read(self.parameters), _read(after)
        alike = [c for c in old if c in new and old[c].shape == new[c].shape]
        if any(channel.kind is ChannelKind.WEIGHT for channel in {*old, *new} - {*alike}):
            raise InputError(
                "The step must return the new parameters, in the form and shapes that it was given."
            )
        if not all(np.isfinite(values).all() for values in new.values()):
            raise StepFailedError("the new parameters are not finite")
        return after, Update(
            {channel: np.asarray(new[channel] - old[channel]) for channel in alike}
        )


def _read(parameters: Any) -> dict[StepChannel, Array]:
    """Whole numbers are counters, keys and flags, but may also hold a statistic of the batch."""
    channels = {}
    for name, leaf in named_leaves(parameters, _ROOT)[0].items():
        if (array := to_numpy(leaf)).dtype.kind == "f":
            precision = np.promote_types(array.dtype, np.float32)
            channels[StepChannel(ChannelKind.WEIGHT, name)] = array.astype(precision, copy=False)
        elif array.dtype.kind in "biu":
            channels[StepChannel(ChannelKind.BUFFER, name)] = array.astype(np.float64)
    return channels


def _next_seed(seed: int) -> int:
    """Not `seed + 1`, with which another series starts."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def _copy(array: Any) -> Any:
    """The step may work in place."""
    if is_tensor(array):
        return array.detach().clone().requires_grad_(array.requires_grad)
    return array.copy() if isinstance(array, np.ndarray) else array
