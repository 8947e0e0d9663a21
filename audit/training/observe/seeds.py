"""Notices when the training loop draws from a generator that was given a seed."""

import pickle
import random
from collections.abc import Sequence
from typing import Any

import torch

from dpaudit.audit.training.generators import global_generators, state_of
from dpaudit.audit.training.observe.log import Log
from dpaudit.audit.training.observe.python_seeds import was_seeded

# A seed from the system has 53 bits or more. One that a person chose, even a date, has fewer.
_LARGEST_CHOSEN = 2**45


class Seeds:
    """A seed that only splits the data is harmless, so a generator counts once a step uses it."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._unseeded = torch.initial_seed()
        self._states: list[tuple[Any, bytes]] = []

    def before_pass(self, generators: Sequence[Any]) -> None:
        self._states = [(one, _fingerprint(one)) for one in (*global_generators(), *generators)]

    def after_step(self) -> None:
        for generator, state in self._states:
            if (library := self._seeded_library(generator)) and _fingerprint(generator) != state:
                self._log.seeded.add(library)
        self._states = []
        # A script that seeds before each step leaves the state as it was.
        if library := self._seeded_library(torch.default_generator):
            self._log.seeded.add(library)

    def _seeded_library(self, generator: Any) -> str | None:
        if isinstance(generator, torch.Generator):
            # A new torch.Generator always starts from the same seed.
            seed, fixed = generator.initial_seed(), torch.Generator().initial_seed()
            chosen = seed != self._unseeded and (seed < _LARGEST_CHOSEN or seed == fixed)
            return "torch" if chosen else None
        if isinstance(generator, random.Random):
            return "random" if was_seeded(generator) else None
        # The old way of seeding discards the seed sequence.
        entropy = getattr(generator._bit_generator.seed_seq, "entropy", 0)
        return "NumPy" if isinstance(entropy, int) and entropy < _LARGEST_CHOSEN else None


def _fingerprint(generator: Any) -> bytes:
    state = state_of(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
