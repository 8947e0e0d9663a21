"""Whether a step function would draw the same noise in every fresh interpreter."""

import inspect
import linecache
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np

from dpaudit.attacks.gradients.step import Batch, StepFailedError, Update
from dpaudit.audit.runtime import seeding
from dpaudit.audit.runtime.seeds.kept import Origin, origins
from dpaudit.audit.runtime.seeds.requests import Requests, watching
from dpaudit.audit.training.probe.function import StepFunction
from dpaudit.audit.training.verdict.charges import Docket
from dpaudit.audit.training.verdict.seeds import SECRET_SEED, accuse_of_fixed_seed

# A coarse update, such as a few signs, may come out the same by chance.
_CALLS, _CALLS_IF_SMALL, _SMALL = 2, 32, 64


def origin_of_noise(
    target: Callable[..., Any], function: StepFunction, batch: Batch
) -> Origin | None:
    """None where it comes from the system. Call it before the step's generators are touched."""
    kept = dict(seeding.generators(target))
    with suppress(StepFailedError):
        first, requests, used = _call(target, function, batch, 0, ())
        seeded = origins(target, {place: kept[place] for place in used})
        if not seeded and not requests.seeds:
            return None
        calls = _CALLS if function.size >= _SMALL else _CALLS_IF_SMALL

        def repeats(places: Collection[str]) -> bool:
            updates = (_call(target, function, batch, n, places)[0] for n in range(calls))
            expected = next(updates)
            return all(np.array_equal(one[c], expected[c]) for one in updates for c in first)

        if repeats(seeded):
            fixed = [place for place in seeded if seeded[place] is Origin.FIXED]
            known = _in_source(target, requests.seeds) and (fixed == list(seeded) or repeats(fixed))
            return Origin.FIXED if known else Origin.UNKNOWN
        # It may count its own calls, and make a seed of that.
        no_other = not (requests.from_system or function.takes_randomness or used - seeded.keys())
        return Origin.UNKNOWN if requests.seeds and no_other else None
    return None


def weigh_origin(docket: Docket, origin: Origin | None) -> None:
    """For a step that was seen to add noise."""
    if origin is Origin.FIXED:
        message = (
            "The step's noise follows from a seed that is the same in every fresh run, so whoever "
            "has the code can subtract it."
        )
        accuse_of_fixed_seed(docket, message, "The step, as fresh interpreters would run it.", 1)
    elif origin is Origin.UNKNOWN:
        docket.cannot_clear(
            "The step's noise follows from a seed, and the audit cannot tell whether that is the "
            f"same in every fresh run. Draw it from a parameter `rng` or `seed`. {SECRET_SEED}"
        )


def _call(
    target: Callable[..., Any],
    function: StepFunction,
    batch: Batch,
    number: int,
    fixed: Collection[str],
) -> tuple[Update, Requests, set[str]]:
    """With new states in all generators but the `fixed`. Also gives the places of those it used."""
    kept = dict(seeding.generators(target))
    own = {place: seeding.state_of(kept[place]) for place in fixed}
    with seeding.preserved_random_state():
        seeding.reseed(target, np.random.SeedSequence(number))
        for place, state in own.items():
            seeding.set_state(kept[place], state)
        before = {place: seeding.fingerprint(one) for place, one in kept.items()}
        requests = Requests()
        update = function.run(batch, number, watching(requests))[1]
        used = {place for place, one in kept.items() if seeding.fingerprint(one) != before[place]}
    return update, requests, used


def _in_source(target: Callable[..., Any], seeds: set[str]) -> bool:
    """Whether these seeds are made only of numbers in the step's file, and the first of a count."""
    code = getattr(inspect.unwrap(getattr(target, "func", target)), "__code__", None)
    source = "".join(linecache.getlines(code.co_filename)) if code else ""
    written = {"0", "1", *re.findall(r"\d+", source.replace("_", ""))}
    return written.issuperset(re.findall(r"\d+", " ".join(seeds)))
