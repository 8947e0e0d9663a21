"""The `random` module keeps no record of its seeds, so they are noted from the script's start."""

import random
from functools import wraps
from typing import Any

_MARK = "_dpaudit_seeded"


def note_python_seeds() -> None:
    seed = random.Random.seed

    @wraps(seed)
    def noting(generator: random.Random, a: Any = None, version: int = 2) -> None:
        setattr(generator, _MARK, a is not None)
        seed(generator, a, version)

    shared: Any = random.seed
    setattr(random.Random, "seed", noting)  # noqa: B010
    random.seed = shared.__self__.seed


def was_seeded(generator: random.Random) -> bool:
    return getattr(generator, _MARK, False)
