"""Splits a run into fits, which each train one model on one set of records, and adds up their ε."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dpaudit import theory
from dpaudit.attacks.batches.sampler import Rows
from dpaudit.audit.training.watch.log import LoggedStep, Mark, Population

SgdPhase = tuple[float, float, int]


@dataclass(eq=False)
class ModelFit:
    """All of these steps spend the same records' privacy on the same weights."""

    model: "TrainedModel"
    populations: list[Population]
    steps: list[LoggedStep] = field(default_factory=list)

    def admits(self, step: LoggedStep) -> bool:
        """Ordinary training on batches of its own is a fit apart from training with noise."""
        apart = _is_ordinary(step) != _is_ordinary(self.steps[0]) and not step.reused
        return not apart and self._shares_records(step.population)

    def _shares_records(self, population: Population | None) -> bool:
        if population is None:
            return not self.populations
        return population in self.populations or any(map(population.overlaps, self.populations))

    @cached_property
    def identities(self) -> Rows | None:
        """Of all its records, sorted. None where the loaders do not number them."""
        known = [one.identities for one in self.populations if one.identities is not None]
        if not known or len(known) < len(self.populations):
            return None
        return np.unique(np.concatenate(known))

    def records_in(self, step: LoggedStep) -> list[Rows]:
        """The step's batches, as places in `identities`."""
        assert self.identities is not None
        assert step.population is not None and step.population.identities is not None
        own = step.population.identities
        return [np.searchsorted(self.identities, own[batch]) for batch in step.batches]

    @cached_property
    def accountants(self) -> list[Any]:
        found = {
            id(step.entry.accountant): step.entry.accountant for step in self.steps if step.entry
        }
        return list(found.values())

    @property
    def declares_noise(self) -> bool:
        return any(step.noise_multiplier is not None for step in self.steps)

    @cached_property
    def unfed(self) -> float:
        """The share of its steps that came without a batch from a loader."""
        return sum(not step.batches for step in self.steps) / len(self.steps)


@dataclass(eq=False)
class TrainedModel:
    """Weights with one line of descent, even across checkpoints and new optimizers."""

    first: Mark
    last: LoggedStep
    parameters: set[object]

    def is_continued_by(self, step: LoggedStep) -> bool:
        accountants = [one.entry.accountant for one in (self.last, step) if one.entry]
        before, left = step.mark.before, self.last.mark.after
        if step.parameters.isdisjoint(self.parameters):
            return bool(before.any()) and np.array_equal(before, left)
        if len(accountants) == 2 and accountants[0] is accountants[1]:
            return True
        comparable = self.first.owner == self.last.mark.owner == step.mark.owner
        if not comparable or not self.first.before.shape == before.shape == left.shape:
            return True
        # Weights that jump half as far as they had come have been initialised again.
        return not np.linalg.norm(before - left) > 0.5 * np.linalg.norm(left - self.first.before)


def _is_ordinary(step: LoggedStep) -> bool:
    return step.ordinary and step.entry is None


def split_by_model(steps: list[LoggedStep]) -> dict[TrainedModel, list[LoggedStep]]:
    models: list[TrainedModel] = []
    by_model: dict[TrainedModel, list[LoggedStep]] = {}
    for step in steps:
        by_model.setdefault(_model_of(step, models), []).append(step)
    return by_model


def split_into_fits(steps: list[LoggedStep]) -> list[ModelFit]:
    fits: list[ModelFit] = []
    for model, own_steps in split_by_model(steps).items():
        own: list[ModelFit] = []
        for step in own_steps:
            fit = next((fit for fit in reversed(own) if fit.admits(step)), None)
            if fit is None:
                own.append(fit := ModelFit(model, []))
            if step.population is not None and step.population not in fit.populations:
                fit.populations.append(step.population)
            fit.steps.append(step)
        fits += own
    return sorted(fits, key=lambda fit: fit.steps[0].index)


def _model_of(step: LoggedStep, models: list[TrainedModel]) -> TrainedModel:
    same = (model for model in reversed(models) if not step.parameters.isdisjoint(model.parameters))
    model = next(same, models[-1] if models else None)
    if model is None or not model.is_continued_by(step):
        models.append(model := TrainedModel(step.mark, step, set()))
    if step.parameters is not model.last.parameters or not model.parameters:
        model.parameters |= step.parameters
    model.last = step
    return model


def phases_of(noise_multipliers: Iterable[float], rates: Iterable[float]) -> list[SgdPhase]:
    """One value of each per step."""
    counts = Counter(zip(noise_multipliers, rates, strict=True))
    return [(sigma, min(rate, 1.0), n) for (sigma, rate), n in counts.items() if rate > 0]


def merged(phases: Iterable[SgdPhase]) -> list[SgdPhase]:
    """One phase for each setting."""
    counts: Counter[tuple[float, float]] = Counter()
    for sigma, rate, steps in phases:
        counts[sigma, rate] += steps
    return [(sigma, rate, steps) for (sigma, rate), steps in counts.items()]


def certain_epsilon(phases: list[SgdPhase], delta: float) -> float:
    return theory.dpsgd_epsilon_lower(phases, delta) if phases else 0.0


def least_scale(phases: list[SgdPhase], epsilon: float, delta: float) -> float:
    """The least factor on all noise multipliers with which the phases meet the claim."""
    if not phases:
        return 0.0
    if min(sigma for sigma, _, _ in phases) == 0 or epsilon == 0:
        return math.inf
    if len(phases) == 1:
        ((sigma, rate, steps),) = phases
        least = theory.calibrate_dpsgd(rate, steps, epsilon=epsilon, delta=delta)
        return least.noise_multiplier / sigma

    def scaled(factor: float) -> theory.Curve:
        return theory.dpsgd_schedule([(sigma * factor, rate, n) for sigma, rate, n in phases])

    # The answer lies between those for the noisiest and the least noisy phase held throughout.
    rates = [rate for _, rate, _ in phases]
    steps, sigmas = sum(n for _, _, n in phases), [sigma for sigma, _, _ in phases]
    low = least_scale([(max(sigmas), min(rates), steps)], epsilon, delta)
    high = least_scale([(min(sigmas), max(rates), steps)], epsilon, delta)
    if low == 0 or high < 1.005 * low:
        return low
    return theory.calibrate(scaled, low / 1.01, high * 1.01, epsilon=epsilon, delta=delta).parameter


def spread_over_steps(
    indices: Sequence[int], probed: Sequence[int], mus: Sequence[float]
) -> list[float]:
    """μ at every step: between two probes, the smaller of theirs."""
    values = np.array(mus)
    after = np.searchsorted(probed, indices, side="left").clip(max=len(probed) - 1)
    before = (np.searchsorted(probed, indices, side="right") - 1).clip(min=0)
    return list(np.minimum(values[before], values[after]).tolist())
