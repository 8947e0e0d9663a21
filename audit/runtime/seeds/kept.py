"""Tells which of the generators that a target keeps start from the same state in every process."""

import inspect
import linecache
import random
import re
import sys
import time
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from dpaudit.audit.core.location import Location
from dpaudit.audit.core.sources import imported_files, is_users
from dpaudit.audit.runtime.packing import pack_modules
from dpaudit.audit.runtime.seeding import fingerprint, generators
from dpaudit.audit.runtime.seeds import restarts
from dpaudit.audit.runtime.targets import unwrapped

# The system gives 53 bits or more. torch's default seed, and most that code passes, have fewer.
_LARGEST_GIVEN = 2**46
# A Mersenne Twister keeps no seed, so each candidate is followed for this many refills.
_REFILLS, _WORDS = 64, 624
_MOST_SEEDS = 500
_GLOBAL = ("random", "numpy", "torch0")
_SEEDING = re.compile(rb"(?i)seed|set_?(rng_)?state|determinis")
_SEEDS_GLOBAL = {
    "random": r"(?<![\w.])random\.seed",
    "numpy": r"\w\.random\.seed",
    "torch0": r"torch\.manual_seed",
}
_SEEDS_NAMED = r"\b{}\b.*(seed|default_rng|Random|RandomState|Generator|SeedSequence)"


class Origin(Enum):
    """Where a generator's state comes from, if not from the system."""

    FIXED = "fixed"
    UNKNOWN = "unknown"
    """The code gave it a seed, which may or may not be the same next time."""


def origins(target: Any, used: Mapping[str, Any]) -> dict[str, Origin]:
    """Of the generators `used`, by place. Call it while they hold the user's own state."""
    on_import = _fixed_on_import(target, used)
    found = {}
    for place, generator in used.items():
        if on_import.get(place):
            found[place] = Origin.FIXED
        elif not _is_in_script(target) if place in _GLOBAL else place in on_import:
            continue  # A seed that the caller set, as a test runner may, is no part of the target.
        elif seed_is_among(generator, _literals()):
            found[place] = Origin.FIXED
        elif _was_given_a_seed(generator):
            found[place] = Origin.UNKNOWN
    return found


def seeding_lines(target: Any, place: str) -> set[Location]:
    """The lines of the user's files that read as giving a seed to the generator at this place."""
    module = sys.modules.get(getattr(unwrapped(target), "__module__", None) or "")
    file = Path(getattr(module, "__file__", ""))
    files = [file, *imported_files(file)] if is_users(module) and file.is_file() else []
    name = re.escape(place.removesuffix(".bits").rpartition(".")[2])
    call = re.compile(_SEEDS_GLOBAL.get(place, _SEEDS_NAMED.format(name)) + r"\((?!\))")
    return {
        Location.of(path, number)
        for path in files
        for number, line in enumerate(path.read_text(errors="replace").split("\n"), start=1)
        if call.search(line.partition("#")[0])
    }


def seed_is_among(generator: Any, texts: Iterable[str]) -> bool:
    """Whether the generator was seeded with one of these numbers, or is torch's unseeded one."""
    seeds = [int(text) for text in texts if text.replace("_", "").isdecimal()][:_MOST_SEEDS]
    if (seed := _recorded_seed(generator)) is not None:
        is_torch = hasattr(generator, "initial_seed")
        return seed in seeds or (is_torch and seed == type(generator)().initial_seed())
    if isinstance(generator, random.Random):
        words = generator.getstate()[1][:_WORDS]
        return any(_python_reaches(random.Random(seed), words) for seed in seeds)
    if (state := _bits(generator).state)["bit_generator"] != "MT19937":
        return False
    candidates = (np.random.RandomState(seed) for seed in seeds if seed < 2**32)
    return any(_numpy_reaches(one, state["state"]["key"]) for one in candidates)


def _python_reaches(candidate: random.Random, words: tuple[int, ...]) -> bool:
    for _ in range(_REFILLS):
        if candidate.getstate()[1][:_WORDS] == words:
            return True
        candidate.getrandbits(32 * _WORDS)
    return False


def _numpy_reaches(candidate: np.random.RandomState, words: Any) -> bool:
    for _ in range(_REFILLS):
        if np.array_equal(_bits(candidate).state["state"]["key"], words):
            return True
        _bits(candidate).random_raw(_WORDS)
    return False


def _literals() -> list[str]:
    """The whole numbers in the user's running script or notebook, which cannot be run again."""
    frames = (info.frame for info in inspect.stack(0))
    files = dict.fromkeys(
        frame.f_code.co_filename
        for frame in frames
        if is_users(sys.modules.get(frame.f_globals.get("__name__", "")))
    )
    cells = getattr(sys.modules.get("__main__"), "In", ())
    text = " ".join([*(line for file in files for line in linecache.getlines(file)), *cells])
    numbers = re.findall(r"(?<![\w.])\d(?:_?\d){0,30}(?![\w.])", text)
    return list(dict.fromkeys(numbers))


def _bits(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", generator)


def _recorded_seed(generator: Any) -> int | None:
    if hasattr(generator, "initial_seed"):
        return int(generator.initial_seed())
    entropy = getattr(getattr(_bits(generator), "seed_seq", generator), "entropy", None)
    return None if entropy is None else int(np.max(np.array(entropy, dtype=object)))


def _was_given_a_seed(generator: Any) -> bool:
    """As far as it shows: `random` keeps no record, and NumPy's old seeding leaves none."""
    if (seed := _recorded_seed(generator)) is None:
        return not isinstance(generator, random.Random)
    return seed < _LARGEST_GIVEN


def _is_in_script(target: Any) -> bool:
    return getattr(unwrapped(target), "__module__", None) == "__main__"


def _of_modules(names: list[str]) -> list[tuple[str, Any]]:
    # Each module by its contents, since the search passes over those of installed libraries.
    return list(generators({name: dict(vars(sys.modules[name])) for name in names}))


def _fixed_on_import(target: Any, used: Mapping[str, Any]) -> dict[str, bool]:
    """For each generator that importing the target sets up: whether fresh interpreters agree."""
    packed, names = pack_modules(target)
    sources = b"".join(source for _, source in packed.sources.values())
    # Importing again takes seconds, and most targets draw from a global that nothing has seeded.
    lead = set(used) - set(_GLOBAL) or any(map(_was_given_a_seed, used.values()))
    if not (names and used and (lead or _SEEDING.search(sources))):
        return {}
    request = restarts.request_for(packed, partial(_states, names))
    first = _fresh_states(request, turn=0)
    in_module = {id(generator): at for at, generator in _of_modules(names) if at in first}
    found = {}
    for place, generator in used.items():
        if (at := in_module.get(id(generator))) is not None:
            seed, state = first[at]
            alike = state is not None and seed == _recorded_seed(generator)
            found[place] = alike and _fresh_states(request, turn=1).get(at) == first[at]
    return found


@cache
def _fresh_states(request: bytes, turn: int) -> dict[str, tuple[int | None, bytes | None]]:
    """Each generator's seed and state in a fresh interpreter. Nothing where the import fails."""
    time.sleep(turn * restarts.SECONDS_APART)
    return restarts.ask(request) or {}


def _states(names: list[str]) -> dict[str, tuple[int | None, bytes | None]]:
    """A state that the import did not touch is given as None."""
    states = {}
    for place, generator in _of_modules(names):
        state = fingerprint(generator)
        states[place] = _recorded_seed(generator), None if state in restarts.UNTOUCHED else state
    return states
