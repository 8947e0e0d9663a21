"""Notices random numbers that a script draws after its last step, as noise on the result is."""

import os
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from dpaudit.audit.training.generators import global_generators, state_of


class LaterDraws:
    """Follows the generators that the script holds, and any that it makes from now on."""

    def __init__(self) -> None:
        self._generators: list[Any] = []
        self._state: bytes | None = None
        self._drawn = False

    def attach(self) -> None:
        for owner, name in [(os, "urandom"), (random, "_urandom"), (np.random, "default_rng")]:
            setattr(owner, name, self._noting(getattr(owner, name)))

    def follow(self, generators: Sequence[Any]) -> None:
        self._generators = list(generators)

    def restart(self, *, needed: bool) -> None:
        """After a step. One that is known to be noisy makes the question needless."""
        self._state, self._drawn = self._fingerprint() if needed else None, False

    @property
    def seen(self) -> bool:
        return self._drawn or (self._state is not None and self._state != self._fingerprint())

    @contextmanager
    def excused(self) -> Iterator[None]:
        """A loader's shuffling and seeding is not noise."""
        drawn = self.seen
        try:
            yield
        finally:
            self.restart(needed=self._state is not None)
            self._drawn = drawn

    def _noting(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*arguments: Any, **keywords: Any) -> Any:
            self._drawn = True
            return real(*arguments, **keywords)

        return noting

    def _fingerprint(self) -> bytes:
        states = map(state_of, (*global_generators(), *self._generators))
        return pickle.dumps(
            [s.numpy().tobytes() if isinstance(s, torch.Tensor) else s for s in states]
        )
