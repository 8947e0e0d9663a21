"""Opacus searches for seconds for a noise multiplier, and each run would ask the same again."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from dpaudit.audit.runtime.patching import Patch, Site


def _sites() -> list[Site]:
    homes = map(sys.modules.get, ("opacus.privacy_engine", "opacus.accountants.utils"))
    return [(home, "get_noise_multiplier", _remembering) for home in homes if home]


remembered_calibration = Patch(_sites).applied


@cache
def _remembering(original: Callable[..., float]) -> Callable[..., float]:
    answers: dict[str, float] = {}

    @wraps(original)
    def remembered(**arguments: Any) -> float:
        if not all(isinstance(value, float | int | str | None) for value in arguments.values()):
            return original(**arguments)
        if (key := repr(arguments)) not in answers:
            answers[key] = original(**arguments)
        return answers[key]

    return remembered
