"""Finds seeded noise in training whose models differ all the same, by their start or batches."""

import time
import warnings
from collections import Counter
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from dpaudit.attacks.models.layers import as_array
from dpaudit.audit.core.evidence import PValue
from dpaudit.audit.core.judge import Judge
from dpaudit.audit.core.report import Cause
from dpaudit.audit.model.draws import Origin, draws_watched
from dpaudit.audit.model.trainer import Stream, Trainer, call
from dpaudit.audit.runtime.clock import Stopped, stoppable
from dpaudit.audit.runtime.seeding import reseed
from dpaudit.audit.runtime.seeds.requests import Requests, watching
from dpaudit.audit.runtime.seeds.restarts import SECONDS_APART
from dpaudit.audit.runtime.seeds.wrappers import AsFresh

_OF_NOISE = ("normal", "standard_normal", "randn", "randn_like", "laplace")
# A line that draws one shape so often is in a loop over steps, and seldom in one over layers.
_STEPS = 3
# Of a line's first draw. Fresh noise repeats the fewest, even in half precision, once in 2⁶⁰ times.
_FEWEST, _KEPT = 6, 64


class _Noise(NamedTuple):
    """The first of what may be a run's noise. Later, its scale could change with the run."""

    values: dict[Origin, list[float]]
    of_opacus: bool
    sets_seeds: bool


def is_refuted_by_its_seed(trainer: Trainer, judge: Judge) -> bool:
    """It takes one run where training sets no seed, and up to three."""
    try:
        first = _noise_of(trainer, 0)
        if not first.sets_seeds or sum(map(len, first.values.values())) < _FEWEST:
            return False
        for number in (1, 2):
            time.sleep(SECONDS_APART * (number == 2))
            if _noise_of(trainer, number).values != first.values:
                return False
    except (Exception, SystemExit, Stopped):  # The games meet the same, and say so.
        return False
    judge_repeated_noise(judge, of_opacus=first.of_opacus)
    return first.of_opacus


def judge_repeated_noise(judge: Judge, *, of_opacus: bool) -> None:
    """Only the draws of Opacus are known to be the noise of the guarantee."""
    if of_opacus:
        judge.accuse(
            judge.weigh(PValue(0.0), share=0, attack="the same noise in fresh runs"),
            Cause.RANDOMNESS,
            "Opacus draws the same noise in every fresh run, so it can be subtracted.",
            "Give its generator no seed. If the seed stays secret, audit with --secret-seed.",
            {"summary": "In two fresh runs, Opacus drew the same noise."},
        )
    else:
        judge.cannot_clear(
            "A fixed seed makes training draw the same Gaussian or Laplace numbers in every fresh "
            "run. If they are its noise, it has no guarantee. Drop the seed, or give --secret-seed."
        )


def _noise_of(trainer: Trainer, number: int) -> _Noise:
    """What Opacus draws. Or else what is drawn step by step, and the last draw of all."""
    first, counts = dict[Origin, list[float]](), Counter[Origin]()
    of_opacus, last = set[Origin](), list[Origin]()

    def note(values: Any, sampler: str, frame: FrameType) -> None:
        some = values.reshape(-1)[:_KEPT]
        some = some if isinstance(some, np.ndarray) else as_array(some)
        if sampler in _OF_NOISE and some.any():
            last[:] = [origin := Origin.of(values, frame)]
            counts[origin] += 1
            first.setdefault(origin, some.tolist())
            if frame.f_globals.get("__name__", "").startswith("opacus.optimizers"):
                of_opacus.add(origin)

    records, rng = trainer.records, reseed(trainer.train, trainer.sequence(Stream.SEEDS, number))
    quiet = warnings.catch_warnings(action="ignore")
    with stoppable(), quiet, watching(Requests()) as requests, draws_watched(note):
        call(trainer.train, records.x, records.y, rng)
    stepwise = [origin for origin, count in counts.items() if count >= _STEPS]
    origins = of_opacus or {*stepwise, *(last if stepwise else ())}
    sets_seeds = bool(requests.seeds) or isinstance(trainer.train, AsFresh)
    return _Noise({origin: first[origin] for origin in origins}, bool(of_opacus), sets_seeds)
