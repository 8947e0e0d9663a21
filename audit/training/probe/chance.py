"""Gives a trial's seed control over every source of noise that can be reached."""

import os
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from dpaudit.audit.training.generators import (
    global_generators,
    seed_with,
    set_state,
    state_of,
    torch_generators,
)

_GAUSSIANS = [(torch, "randn"), (torch, "randn_like"), (torch, "normal"), (torch.Tensor, "normal_")]
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


class Chance:
    """Seeds the global generators and `generators`, and outlasts the script's own seeding."""

    def __init__(self, generators: Sequence[Any]) -> None:
        self._generators: list[Any] = [*global_generators(), *generators]
        self._seed: int | None = None
        self._entropy = random.Random()
        self._own = [state_of(generator) for generator in self._generators]

    def return_to_own(self) -> None:
        """Give the code the noise that it would have drawn first, had it been left alone."""
        self._seed = None
        for generator, state in zip(self._generators, self._own, strict=True):
            set_state(generator, state)

    def reseed(self, seed: int) -> None:
        self._seed = None
        words = np.random.SeedSequence(seed).generate_state(len(self._generators)).tolist()
        for generator, word in zip(self._generators, words, strict=True):
            seed_with(generator, word)
        self._entropy.seed(seed)
        self._seed = seed

    def start_from(self, seed: int) -> None:
        """Seed the generators, and leave the code's own seeding to act as it would."""
        self.reseed(seed)
        self._seed = None

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Whatever draws random numbers in here leaves the generators as they were."""
        seed, states = self._seed, [state_of(generator) for generator in self._generators]
        try:
            yield
        finally:
            self._seed = seed
            for generator, state in zip(self._generators, states, strict=True):
                set_state(generator, state)

    @contextmanager
    def in_control(self) -> Iterator[None]:
        """Until the first `reseed`, the script's noise is still its own."""
        wrappers: list[tuple[Any, str, Callable[[Any], Any]]] = [
            *((owner, name, self._stirring) for owner, name in _GAUSSIANS),
            (np.random, "seed", self._salting),
            (np.random, "default_rng", self._salting),
            (random, "seed", self._salting),
            (os, "urandom", self._entropy_source),
            (random, "_urandom", self._entropy_source),
        ]
        with ExitStack() as stack:
            for owner, name, wrap in wrappers:
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
            yield

    def _stirring(self, draw: Callable[..., Any]) -> Callable[..., Any]:
        """Equal generator states still give equal noise, but only within one trial."""

        def stirred(*arguments: Any, **keywords: Any) -> Any:
            if self._seed is not None:
                given = keywords.get("generator")
                for generator in torch_generators() if given is None else [given]:
                    state = generator.get_state().numpy().tobytes()
                    generator.manual_seed(zlib.crc32(state, self._seed % 2**32))
            return draw(*arguments, **keywords)

        return stirred

    def _salting(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def salted(seed: Any = None, *rest: Any, **keywords: Any) -> Any:
            if self._seed is not None and isinstance(seed, int | np.integer | list | tuple):
                seed = zlib.crc32(repr(seed).encode(), self._seed % 2**32)
            return start(seed, *rest, **keywords)

        return salted

    def _entropy_source(self, read: Callable[[int], bytes]) -> Callable[[int], bytes]:
        return lambda size: read(size) if self._seed is None else self._entropy.randbytes(size)


@contextmanager
def no_dropout(models: Sequence[torch.nn.Module] = ()) -> Iterator[None]:
    """Clipping must hold for every mask, so trials use the one that drops nothing.

    Otherwise one more record would shift the other records' masks, and the noise.
    """
    attention = functional.scaled_dot_product_attention

    def attend(*arguments: Any, **keywords: Any) -> Any:
        keywords.pop("dropout_p", None)
        return attention(
            *arguments[:4], *([0.0] if arguments[4:] else []), *arguments[5:], **keywords
        )

    with ExitStack() as stack:
        for name in _DROPOUTS:
            stack.enter_context(mock.patch.object(functional, name, _unchanged))
        stack.enter_context(mock.patch.object(functional, "scaled_dot_product_attention", attend))
        for module in (module for model in models for module in model.modules()):
            if isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention):
                stack.enter_context(mock.patch.object(module, "dropout", 0.0))
        yield


def _unchanged(input: Any, *arguments: Any, **keywords: Any) -> Any:
    return input
