"""Splits a run into fits: the steps that train one model on one set of records."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dpaudit.attacks.batches.sampler import Rows
from dpaudit.audit.training.observe.log import Mark, Population, Step


@dataclass(eq=False)
class Fit:
    """All of these steps spend the same records' privacy on the same weights."""

    model: "Model"
    populations: list[Population]
    steps: list[Step] = field(default_factory=list)

    def admits(self, step: Step) -> bool:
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

    def records_in(self, step: Step) -> list[Rows]:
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
class Model:
    """Weights with one line of descent, even across checkpoints and new optimizers."""

    first: Mark
    last: Step
    parameters: set[object]

    def is_continued_by(self, step: Step) -> bool:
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


def _is_ordinary(step: Step) -> bool:
    return step.ordinary and step.entry is None


def split_by_model(steps: list[Step]) -> dict[Model, list[Step]]:
    models: list[Model] = []
    by_model: dict[Model, list[Step]] = {}
    for step in steps:
        by_model.setdefault(_model_of(step, models), []).append(step)
    return by_model


def split_into_fits(steps: list[Step]) -> list[Fit]:
    fits: list[Fit] = []
    for model, own_steps in split_by_model(steps).items():
        own: list[Fit] = []
        for step in own_steps:
            fit = next((fit for fit in reversed(own) if fit.admits(step)), None)
            if fit is None:
                own.append(fit := Fit(model, []))
            if step.population is not None and step.population not in fit.populations:
                fit.populations.append(step.population)
            fit.steps.append(step)
        fits += own
    return sorted(fits, key=lambda fit: fit.steps[0].index)


def _model_of(step: Step, models: list[Model]) -> Model:
    same = (model for model in reversed(models) if not step.parameters.isdisjoint(model.parameters))
    model = next(same, models[-1] if models else None)
    if model is None or not model.is_continued_by(step):
        models.append(model := Model(step.mark, step, set()))
    if step.parameters is not model.last.parameters or not model.parameters:
        model.parameters |= step.parameters
    model.last = step
    return model
