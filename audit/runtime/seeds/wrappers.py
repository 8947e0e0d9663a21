"""A target as a fresh interpreter would run it, and as it would run with a secret seed.

Each is a partial that adds no argument, so it shows the target's signature and generators.
"""

import pickle
from collections.abc import Collection
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dpaudit.audit.runtime.seeding import fingerprint, generators, seed_with, set_state
from dpaudit.audit.runtime.seeds.requests import Requests, watching
from dpaudit.audit.runtime.targets import Target

_found: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


class AsFresh(partial[Any]):
    """Each call finds the generators that have a fixed seed in one and the same state."""

    states: dict[str, bytes]

    @classmethod
    def of(cls, target: Target, fixed: Collection[Any]) -> Target:
        if not fixed:
            return target
        wrapper, wanted = cls(target), set(map(id, fixed))
        found = _by_place(wrapper, ()).items()
        wrapper.states = {place: fingerprint(one) for place, one in found if id(one) in wanted}
        return wrapper

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        found = _by_place(self, self.states)
        for place in self.states.keys() & found.keys():
            set_state(found[place], pickle.loads(self.states[place]))
        return super().__call__(*args, **keywords)


class WithSecretSeeds(partial[Any]):
    """Each call replaces the seeds that the target sets, by a secret that `reseed` decides."""

    secrets: np.random.Generator
    twins: list[list[str]]
    """Places of kept generators in one state. A secret seed would leave them so."""
    is_service: bool
    """Whether a call returns a function, which then keeps that call's secret."""

    @classmethod
    def of(cls, target: Target, *, is_service: bool) -> "WithSecretSeeds":
        wrapper = cls(target)
        by_state: dict[bytes, list[str]] = {}
        for place, generator in _by_place(wrapper, ()).items():
            by_state.setdefault(fingerprint(generator), []).append(place)
        wrapper.twins = [places for places in by_state.values() if len(places) > 1]
        wrapper.secrets, wrapper.is_service = np.random.default_rng(), is_service
        return wrapper

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        secret = int(self.secrets.integers(2**63))
        for number, places in enumerate(self.twins):
            found = _by_place(self, places)
            for place in found.keys() & set(places):
                seed_with(found[place], np.random.SeedSequence((secret, number)))
        result = _under(secret, super().__call__, *args, **keywords)
        return partial(_under, secret, result) if self.is_service and callable(result) else result


def _under(secret: int, function: Target, /, *args: Any, **keywords: Any) -> Any:
    with watching(Requests(secret)):
        return function(*args, **keywords)


def _by_place(wrapper: partial[Any], needed: Collection[str]) -> dict[str, Any]:
    """This process's generators. A place means the same in a worker, where an object would not."""
    if wrapper not in _found or not _found[wrapper].keys() >= set(needed):
        inner = partial(wrapper.func, *wrapper.args, **wrapper.keywords)
        _found[wrapper] = dict(generators(inner))
    return _found[wrapper]
