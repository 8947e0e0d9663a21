"""Gives a trial's seed control over every source of noise that can be reached."""

import os
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np

from dpaudit.audit.runtime import seeding


class TrialControl:
    """Seeds the global generators and `generators`, and outlasts the code's own seeding."""

    def __init__(self, generators: Iterable[Any]) -> None:
        found = [*(generator for _, generator in seeding.generators(None)), *generators]
        self._generators = list({id(generator): generator for generator in found}.values())
        self._seed: int | None = None
        self._entropy = random.Random()
        self._own = self._states()
        self.rounding = 0.0
        """The share by which the coarsest type that torch computes in may move a clip norm."""

    def return_to_own(self) -> None:
        """Give the code the noise that it would have drawn first, had it been left alone."""
        self._set(None, self._own)

    def reseed(self, seed: int, *, salted: bool = True) -> None:
        """If `salted`, it is also mixed into the seeds that the code sets."""
        self._seed = None
        for place, generator in enumerate(self._generators):
            seeding.seed_with(generator, np.random.SeedSequence([seed, 1 + place]))
        self._entropy.seed(seed)
        self._seed = seed if salted else None

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Whatever draws random numbers in here leaves the generators as they were."""
        seed, states = self._seed, self._states()
        try:
            yield
        finally:
            self._set(seed, states)

    def take(self, parameters: Iterable[Any], models: Sequence[Any]) -> ExitStack:
        """Lasts until the result is closed. Before the first `reseed`, noise is the code's own."""
        stack = ExitStack()
        wrappers: list[tuple[Any, str, Callable[[Any], Any]]] = [
            (np.random, "seed", self._salting),
            (np.random, "default_rng", self._salting),
            (random, "seed", self._salting),
            (os, "urandom", self._entropy_source),
            (random, "_urandom", self._entropy_source),
        ]
        for owner, name, wrap in wrappers:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        if "torch" in sys.modules:
            from dpaudit.audit.training.probe import torch_patches

            for parameter in parameters:
                self._note_type(parameter.dtype)
            stack.enter_context(torch_patches.stirred_noise(lambda: self._seed))
            stack.enter_context(torch_patches.no_dropout(models))
            stack.enter_context(torch_patches.noting_autocast(self._note_type))
        return stack

    def _note_type(self, kind: Any) -> None:
        # A norm, a factor and a product are each rounded, and the canary that gains most is chosen.
        if kind.is_floating_point:
            self.rounding = max(self.rounding, 5 * sys.modules["torch"].finfo(kind).eps)

    def _states(self) -> list[Any]:
        return list(map(seeding.state_of, self._generators))

    def _set(self, seed: int | None, states: list[Any]) -> None:
        self._seed = seed
        for generator, state in zip(self._generators, states, strict=True):
            seeding.set_state(generator, state)

    def _salting(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def salted(seed: Any = None, *rest: Any, **keywords: Any) -> Any:
            if self._seed is not None and isinstance(seed, int | np.integer | list | tuple):
                seed = zlib.crc32(repr(seed).encode(), self._seed % 2**32)
            return start(seed, *rest, **keywords)

        return salted

    def _entropy_source(self, read: Callable[[int], bytes]) -> Callable[[int], bytes]:
        return lambda size: read(size) if self._seed is None else self._entropy.randbytes(size)


@contextmanager
def noting_overflows(places: set[tuple[int, str]]) -> Iterator[None]:
    """Notes where a step meets infinities or NaN. Masks hold some, so compare two runs."""
    with ExitStack() as stack:
        if "torch" in sys.modules:
            from dpaudit.audit.training.probe.torch_patches import NotFinite

            stack.enter_context(NotFinite(places))
        with np.errstate(all="call", under="ignore", call=lambda error, _: places.add((0, error))):
            yield
